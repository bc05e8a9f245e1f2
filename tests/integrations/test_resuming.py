"""Resuming under the real frameworks. The checks are in the programs, which import them once."""

import itertools
import multiprocessing
import socket
import sys

import pytest
import torch.distributed as dist

from potluck.integrations import ranks
from tests.support.programs import PROGRAMS, finished

pytestmark = pytest.mark.timeout(600)

FRAMEWORKS = ("plain", "lightning", "accelerate", "trainer")
RANKS, DATA, WORKERS = ("1", "2"), ("map", "stream"), ("0", "2", "persistent")
CHECKPOINTS = ("first", "middle", "last", "between")
PAIRWISE = [
    (framework, RANKS[(i + j // 2) % 2], DATA[(j + i // 2) % 2], WORKERS[max((i + j) % 4 - 1, 0)], checkpoint)
    for (i, framework), (j, checkpoint) in itertools.product(enumerate(FRAMEWORKS), enumerate(CHECKPOINTS))
]


def run_matrix(cases, folder):
    finished(
        sys.executable, PROGRAMS / "resume_matrix.py", folder, *map(",".join, cases), POTLUCK_SHARE="none"
    )


def test_every_pair_of_choices(tmp_path):
    for (i, some), (j, others) in itertools.combinations(
        enumerate((FRAMEWORKS, RANKS, DATA, WORKERS, CHECKPOINTS)), 2
    ):
        assert {(case[i], case[j]) for case in PAIRWISE} == set(itertools.product(some, others))
    run_matrix(PAIRWISE, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_whole_matrix(framework, tmp_path):
    run_matrix(itertools.product([framework], RANKS, DATA, WORKERS, ["+".join(CHECKPOINTS)]), tmp_path)


def test_other_cases(tmp_path):
    finished(sys.executable, PROGRAMS / "resume_cases.py", tmp_path, cwd=tmp_path, POTLUCK_SHARE="none")


def test_gathering_takes_large_states_and_does_not_wait_for_ever(monkeypatch):
    def as_rank(rank):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        gathered = ranks.gather_on_first(contents[rank], "both", rank, 2)
        if rank == 0:
            assert gathered == contents
            ranks._PATIENCE_S /= 100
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
