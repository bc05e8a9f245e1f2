import pytest

from benchmarks.peers import figures
from benchmarks.peers.cases import CASES

RATES = {
    "torch v1": [100, 200, 100],
    "Potluck v1": [300, 400, 260],
    "torch v2": [130, 200, 130],
    "DALI": [150, 150, 150],
    "SPDL": [90, 900, 90],
    "Grain": [200, 200, 250],
    "the limit": [999, 999, 999],
}


def judged(rates):
    entrants = [entrant for entrant in CASES["first"].entrants if entrant.name in rates]
    loaders = {
        e.name: figures.Loader(e.library, {}, {figures.RATE: figures.Spread.of(rates[e.name])}, False)
        for e in entrants
    }
    return {
        r.why: (r.theirs, r.main.median, r.met) for r in figures.compared(CASES["first"], entrants, loaders)
    }


def test_ratios_are_taken_within_a_repeat_against_the_fastest_by_median():
    assert judged(RATES) == {
        "the same code": ("torch v1", 2.6, True),
        "the faster torch": ("torch v2", 2.0, False),
        "the fastest peer": ("Grain", 1.5, True),
    }


@pytest.mark.parametrize("absent", ["DALI", "SPDL", "Grain"])
def test_there_is_no_verdict_on_peers_unless_all_ran(absent):
    assert "the fastest peer" not in judged({name: rates for name, rates in RATES.items() if name != absent})
