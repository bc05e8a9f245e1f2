import pytest

from potluck.integrations.summary import closing_lines

RANK = {"pid": 1, "samples": 100, "decoded": 10, "reused": 90, "fused": 100, "seconds": 10}
RANK |= {"waits": {"auto": 5}, "left_alone": {}, "disabled": False}


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"waits": {"fixed": 0.1}}, "nothing"),
        ({"waits": {"fixed": 5, "none": 1}}, "add --tune"),
        ({"waits": {"fixed": 1, "none": 5}}, "has no workers"),
        ({"waits": {"stream": 5}}, "IterableDataset"),
        ({"decoded": 0, "reused": 0}, "potluck.shared"),
        ({"left_alone": {"Blur\x1b: it has no kernel": 100}}, "Blur?: it has no kernel"),
        ({"decoded": 90, "reused": 10}, "POTLUCK_MEMORY"),
        ({}, "more CPUs"),
        ({"disabled": True}, "POTLUCK_DISABLE"),
    ],
)
def test_the_next_step(changes, advice):
    assert advice in closing_lines([RANK | changes])[-1]


def test_ranks_are_added_up():
    time, reuse, _ = closing_lines([RANK, RANK | {"pid": 2, "waits": {"auto": 1}}])
    assert time.startswith("200 samples; waited 3.0 s for data in each of 2 processes, on average (30%")
    assert reuse.startswith("180 reused from the pool, 20 decoded")


def test_a_loader_that_ran_without_potluck_is_not_called_unseen():
    assert closing_lines([{"outsider": "Stateful"}]) == ["Stateful ran without Potluck."]
