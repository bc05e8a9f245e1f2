"""Resumed runs against the uninterrupted run and against torch's loader.

It takes a folder. Its checks are cases such as `lightning,2,map,persistent,first+last`. Each rank of each
case is forked, since importing the frameworks takes far longer than a case.
"""

import gc
import logging
import multiprocessing
import os
import socket
import sys
import threading
import warnings
from pathlib import Path

import msgspec
import resumers
import torch
import torch.distributed as dist
from common import notices
from resumers import BATCHES, CHECKPOINTS, EPOCHS, SIZE, rank_and_ranks
from torch.utils.data import DataLoader as TorchLoader

import potluck
from potluck.loader.iterator import BaseIterator
from tests.support.heap import make_forks_cheap
from tests.support.processes import wait_until
from tests.support.programs import serve_checks

WORKERS = {"0": {}, "2": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}
RUNS = {
    "plain": resumers.plain,
    "lightning": resumers.with_lightning,
    "accelerate": resumers.with_accelerate,
    "trainer": resumers.with_trainer,
}
delivered = []


def builder(cls, framework, data, workers):
    rank, ranks = rank_and_ranks()
    length = ranks * BATCHES * SIZE

    def build():
        if data == "stream":
            dataset = resumers.stream(length, is_split=framework in ("plain", "lightning"))
            return cls(dataset, SIZE, **WORKERS[workers])
        dataset = resumers.Rows(length)
        if framework == "plain" and ranks > 1:
            sampler = torch.utils.data.DistributedSampler(dataset, ranks, rank)
            return cls(dataset, SIZE, sampler=sampler, **WORKERS[workers])
        return cls(dataset, SIZE, shuffle=True, **WORKERS[workers])

    return build


def check(folder, framework, data, workers, names):
    def run(cls, writer, name=None, how=RUNS[framework]):
        (folder / writer).mkdir(exist_ok=True)
        delivered.clear()
        batches = how(builder(cls, framework, data, workers), folder / writer, name)
        is_reading = not (rank_and_ranks()[0] and data == "stream")  # accelerate reads on rank 0 alone.
        assert not is_reading or bool(delivered) == (is_installed or cls is not TorchLoader)
        return batches

    def assert_exact(cls, writer, names, **how):
        for name in names:
            assert run(cls, writer, name, **how) == whole[CHECKPOINTS[name] :], name

    is_installed = False
    whole = run(TorchLoader, "torch")
    assert len(whole) == EPOCHS * BATCHES
    torchs = {} if framework == "plain" else {name: run(TorchLoader, "torch", name) for name in names}
    if framework != "trainer":  # It builds its own loader.
        with notices() as said:
            assert run(potluck.DataLoader, "explicit") == whole
            if framework == "accelerate":
                assert {name: run(potluck.DataLoader, "torch", name) for name in names} == torchs
                if ends := {"last", "between"} & {*names}:
                    run(potluck.DataLoader, "states", how=resumers.with_accelerate_and_states)
                    assert_exact(
                        potluck.DataLoader, "states", sorted(ends), how=resumers.with_accelerate_and_states
                    )
            else:
                assert_exact(potluck.DataLoader, "explicit", names)
        assert not said
    if framework == "lightning":
        assert {name: run(TorchLoader, "explicit", name) for name in names} == torchs
        assert {name: run(potluck.DataLoader, "torch", name) for name in names} == torchs
    if framework == "lightning" and rank_and_ranks()[1] > 1 and "middle" in names:
        for spoiled in (None, msgspec.msgpack.encode(["its state was not saved"])):
            checkpoint = torch.load(folder / "explicit" / "middle")
            checkpoint["loops"]["fit_loop"]["state_dict"]["potluck"][1] = spoiled
            torch.save(checkpoint, folder / "explicit" / (name := f"spoiled-{rank_and_ranks()[0]}"))
            assert run(potluck.DataLoader, "explicit", name) == torchs["middle"]
    potluck.install()
    is_installed = True
    with notices() as said:
        assert run(TorchLoader, "adopted") == whole
        if framework == "plain":
            assert_exact(TorchLoader, "adopted", names)
        assert {name: run(TorchLoader, "adopted", name) for name in torchs} == torchs
    assert not said
    if framework == "lightning":
        ours, theirs = (torch.load(folder / writer / "middle")["loops"] for writer in ("adopted", "torch"))
        assert ours == theirs


def other_threads_sleep():
    tasks = [
        task for task in Path("/proc/self/task").iterdir() if int(task.name) != threading.get_native_id()
    ]
    try:
        return not any(") R " in (task / "stat").read_text() for task in tasks)
    except OSError:  # One has just ended.
        return False


def as_rank(rank, ranks, port, folder, framework, *case):
    if ranks > 1:
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(number) for name, number in numbers.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        # Before Python 3.12, a child hangs if it is forked while a thread of gloo's enters Python.
        os.register_at_fork(before=lambda: wait_until(other_threads_sleep, "gloo is idle"))
        dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=ranks)
    check(folder, framework, *case)
    if ranks > 1:
        dist.barrier()


def run_case(case):
    framework, ranks, data, workers, names = case.split(",")
    (folder := Path(sys.argv[1]) / case).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = int(ranks), port, folder, framework, data, workers, names.split("+")
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=as_rank, args=(rank, *arguments), name=case) for rank in range(int(ranks))]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)


def count_batches(next_batch=BaseIterator.__next__):
    BaseIterator.__next__ = lambda self: delivered.append(None) or next_batch(self)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    count_batches()
    gc.freeze()
    make_forks_cheap()
    serve_checks(run_case)
