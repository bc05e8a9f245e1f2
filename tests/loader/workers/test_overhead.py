"""What workers cost beyond torch's, as far as it can be counted."""

import gc
import os
import pickle
import pickletools
import sys
import traceback

import pytest
import torch

import potluck
from potluck.machine.timeouts import timeouts
from potluck.protocol.wire import Wire
from tests.support.auto_loaders import family
from tests.support.loader_datasets import Made
from tests.support.processes import is_gone, wait_until


class Unpickled(list):
    """Leaves a file for each process that unpickles it."""

    def __setstate__(self, state):
        (state["folder"] / str(os.getpid())).touch()


def test_many_persistent_loaders_have_three_fork_servers():
    gc.collect()
    others = family()
    loaders = [potluck.DataLoader(range(4), None, num_workers=1, persistent_workers=True) for _ in range(6)]
    assert [list(loader) for loader in loaders] == [[0, 1, 2, 3]] * 6
    assert len(family() - others) <= 6 + 3


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_fork_server_has_no_dataset_of_its_own_and_goes_with_its_loader(method, tmp_path):
    gc.collect()
    dataset, others = Unpickled(range(4)), family()
    dataset.folder = tmp_path
    loader = potluck.DataLoader(
        dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context=method
    )
    assert list(loader) == [0, 1, 2, 3]
    processes = family() - others
    assert (len(processes), len(list(tmp_path.iterdir()))) == (2, 1)
    del loader
    wait_until(lambda: all(map(is_gone, processes)), "both are gone")


def test_the_messages_for_a_batch_of_text_name_no_class(monkeypatch):
    def receive(wire):
        frames = real(wire)
        payloads.extend(frame.payload for frame in frames if wire.socket.getpeername() == "")
        return frames

    payloads, real = [], Wire.receive
    monkeypatch.setattr(Wire, "receive", receive)
    assert list(potluck.DataLoader(["text"] * 200, 2, num_workers=1)) == [["text"] * 2] * 100
    untimed = [payload for payload in payloads if not pickle.loads(payload)[4]]
    assert untimed
    assert not any("GLOBAL" in code.name for payload in untimed for code, _, _ in pickletools.genops(payload))


def stack_depth(index):
    return hasattr(sys, "tracebacklimit"), len(traceback.extract_stack()) > 0


def test_seeding_a_worker_leaves_its_tracebacks_whole():
    assert list(potluck.DataLoader(Made(stack_depth, 1), None, num_workers=1)) == [[False, True]]


def test_loaders_beyond_the_first_three_keep_no_buffers_between_epochs(monkeypatch):
    def buffers_of(loader):
        with open(f"/proc/{loader._iterator._workers[0].pid}/maps") as maps:
            return maps.read().count("potluck-batch")

    monkeypatch.setattr(timeouts, "worker_idle_s", 600)
    dataset = [torch.zeros(1 << 14)] * 4
    loaders = [potluck.DataLoader(dataset, 2, num_workers=1, persistent_workers=True) for _ in range(4)]
    assert [sum(map(len, loader)) for loader in loaders] == [4] * 4
    wait_until(lambda: not buffers_of(loaders[-1]), "its buffers are gone")
