import pytest

from benchmarks.peers import figures
from benchmarks.peers.cases import CASES

RATES = {
    "torch v1": [100, 200, 100],
    "Potluck v1, a tenth": [800, 1000, 750],
    "torch v2": [130, 200, 130],
    "DALI": [150, 150, 150],
    "SPDL": [90, 900, 90],
    "Grain": [250, 200, 250],
}


def judged(rates):
    entrants = [entrant for entrant in CASES["one"].entrants if entrant.name in rates]
    loaders = {
        e.name: figures.Loader(e.library, {}, {figures.RATE: figures.Spread.of(rates[e.name])}, False)
        for e in entrants
    }
    ratios = figures.compared(CASES["one"], entrants, loaders)
    return {ratio.why: (ratio.theirs, ratio.main.median, ratio.met) for ratio in ratios}


def test_ratios_are_taken_within_a_repeat_against_the_fastest_by_median():
    assert judged(RATES) == {
        "the same code": ("torch v1", 7.5, True),
        "the fastest peer": ("Grain", 3.2, False),
    }


@pytest.mark.parametrize("absent", ["DALI", "SPDL", "Grain"])
def test_there_is_no_verdict_on_peers_unless_all_ran(absent):
    assert "the fastest peer" not in judged({name: rates for name, rates in RATES.items() if name != absent})
