import msgspec
import pytest

from potluck.integrations.summary import closing_lines, report
from tests.support.profiles import made

RANK = {"pid": 1, "samples": 100, "decoded": 10, "reused": 90, "fused": 100, "seconds": 10}
RANK |= {"waited_s": 5, "profiles": [], "disabled": False}


def rank(*profiles):
    return RANK | {"profiles": msgspec.json.decode(msgspec.json.encode(profiles))}


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        (rank(made(step_ms=5)), "nothing; loading data is not"),
        (rank(made(blocked_ms=20)), "storage is the limit. Raise num_workers from 2 to"),
        (rank(made(blocked_ms=20)), "--tune does that"),
        (rank(made(workers=0)), "Raise num_workers from 0 to"),
        (rank(made(steps={"Blur\x1b": 9}, cpus=2)), r"Take Blur\x1b out of the loader"),
        (RANK, "too short"),
        (RANK | {"disabled": True}, "POTLUCK_DISABLE"),
    ],
)
def test_the_next_step(entry, advice):
    assert advice in closing_lines([entry])[-1]


def test_ranks_are_added_up_and_the_starved_one_is_judged():
    ranks = [rank(made(step_ms=10)), rank(made(blocked_ms=20)) | {"pid": 2, "waited_s": 1}]
    time, reuse, step = closing_lines(ranks)
    assert time.startswith("200 samples; waited 3.0 s for data in each of 2 processes, on average (30%")
    assert reuse.startswith("180 reused from the pool, 20 decoded")
    assert "storage" in step


def test_a_loader_that_ran_without_potluck_is_not_called_unseen():
    assert closing_lines([{"bypass": "Stateful"}]) == ["Stateful ran without Potluck."]


def test_a_report_whose_folder_has_gone_is_no_traceback(tmp_path):
    assert "can't be written" in report([rank(made())], tmp_path / "gone" / "report.html")
