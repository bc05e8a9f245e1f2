"""Resuming under the real frameworks. The checks are in the programs, which import them once."""

import itertools
import multiprocessing
import socket

import pytest
import torch.distributed as dist

from potluck.integrations import ranks
from potluck.machine.timeouts import timeouts
from tests.support.programs import checker, checks_in

pytestmark = pytest.mark.timeout(600)

FRAMEWORKS = ("plain", "lightning", "accelerate", "trainer")
RANKS, DATA, WORKERS = ("1", "2"), ("map", "stream"), ("0", "2", "persistent")
CHECKPOINTS = ("first", "middle", "last", "between")
PAIRWISE = [
    (framework, RANKS[(i + j // 2) % 2], DATA[(j + i // 2) % 2], WORKERS[max((i + j) % 4 - 1, 0)], checkpoint)
    for (i, framework), (j, checkpoint) in itertools.product(enumerate(FRAMEWORKS), enumerate(CHECKPOINTS))
]


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    with checker(tmp_path_factory, "resume_matrix.py", POTLUCK_SHARE="none") as check:
        yield check


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    with checker(tmp_path_factory, "resume_cases.py", POTLUCK_SHARE="none") as check:
        yield check


def test_the_default_cases_have_every_pair_of_choices():
    for (i, some), (j, others) in itertools.combinations(
        enumerate((FRAMEWORKS, RANKS, DATA, WORKERS, CHECKPOINTS)), 2
    ):
        assert {(case[i], case[j]) for case in PAIRWISE} == set(itertools.product(some, others))


@pytest.mark.parametrize("case", PAIRWISE, ids="-".join)
def test_every_pair_of_choices(matrix, case):
    matrix(",".join(case))


@pytest.mark.slow
@pytest.mark.parametrize("case", list(itertools.product(FRAMEWORKS, RANKS, DATA, WORKERS)), ids="-".join)
def test_the_whole_matrix(matrix, case):
    matrix(",".join([*case, "+".join(CHECKPOINTS)]))


@pytest.mark.parametrize("name", checks_in("resume_cases.py"))
def test_other_cases(cases, name):
    cases(name)


def test_gathering_takes_large_states_and_does_not_wait_for_ever(monkeypatch):
    def as_rank(rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        gathered = ranks.gather_on_first(contents[rank], "both", rank, 2)
        if rank == 0:
            assert gathered == contents
            timeouts.other_ranks_s /= 100
            assert ranks.gather_on_first(b"a", "alone", 0, 2) == [b"a", None]
            assert ranks.gather_on_first(b"a", "both", 0, 2) == [b"a", None]
        dist.barrier()
        store = dist.distributed_c10d._get_default_store()
        if rank:
            keys = store.num_keys()
            for moment in ("one", "two", "three"):
                ranks.gather_on_first(moment.encode(), moment, 1, 2)
            assert store.num_keys() == keys
        dist.barrier()
        if rank == 0:
            assert ranks.gather_on_first(b"a", "two", 0, 2) == [b"a", None]
            assert ranks.gather_on_first(b"a", "three", 0, 2) == [b"a", b"three"]
        dist.barrier()

    contents = [b"a", b"bcd" * (3 << 20)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    processes = [multiprocessing.get_context("fork").Process(target=as_rank, args=(r,)) for r in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
