"""Signals that reach a whole job, or only its trainer."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys

import pytest
import torch

import potluck
from potluck.client import control
from potluck.machine.fault_points import hooks
from tests.support.auto_loaders import family
from tests.support.dying import Deadly, Fault, hang
from tests.support.loader_datasets import Made
from tests.support.parity import describe
from tests.support.processes import is_gone, wait_until

MODES = pytest.mark.parametrize(
    "options",
    [{"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, {"num_workers": "auto"}],
    ids=["fixed", "persistent", "auto"],
)


@contextlib.contextmanager
def job(train):
    """A trainer in a process group of its own, and its standard error as a terminal would show it."""

    def run():
        os.setsid()
        sys.stderr = sys.__stderr__
        torch.set_num_threads(1)
        train()

    (trainer := multiprocessing.get_context("fork").Process(target=run)).start()
    try:
        yield trainer
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(trainer.pid, signal.SIGKILL)
        trainer.join()


def wait_for_victim(fault):
    wait_until(lambda: sum(file.stat().st_size > 0 for file in fault.folder.iterdir()) == 1, "it is there")


@MODES
def test_a_killed_trainer_takes_even_workers_that_hold_the_interpreters_lock(options, tmp_path):
    fault, others = Fault(tmp_path, [0], action=lambda: ctypes.PyDLL(None).sleep(600)), family()
    with job(lambda: list(potluck.DataLoader(Deadly(fault), **options))) as trainer:
        wait_for_victim(fault)
        started = family() - others
        trainer.kill()
        assert set(fault.victims) < started
        wait_until(lambda: all(map(is_gone, started)), "all have gone")


@MODES
def test_ctrl_c_is_one_keyboard_interrupt(options, tmp_path, capfd):
    fault, others = Fault(tmp_path, [3], action=hang), family()
    with job(lambda: list(potluck.DataLoader(Deadly(fault), **options))) as trainer:
        wait_for_victim(fault)
        started = family() - others
        os.killpg(trainer.pid, signal.SIGINT)
        wait_until(lambda: all(map(is_gone, started)), "all have gone")
    errors = capfd.readouterr().err
    assert (errors.count("Traceback"), errors.count("KeyboardInterrupt"), errors.count("potluck:")) == (
        1,
        1,
        0,
    )


def test_ctrl_c_spares_the_server_that_the_job_started_and_other_jobs(home, tmp_path):
    fault = Fault(tmp_path, [3], action=hang)
    with job(lambda: list(potluck.DataLoader(Deadly(fault), num_workers=1, share="exact"))) as trainer:
        wait_for_victim(fault)
        server = wait_until(lambda: control.status(home), "the server answers").server_pid
        neighbour = iter(potluck.DataLoader(range(9), None, num_workers=1, share="exact"))
        os.killpg(trainer.pid, signal.SIGINT)
        wait_until(lambda: is_gone(trainer.pid), "the job has ended")
    assert list(neighbour) == list(range(9))
    assert control.status(home).server_pid == server


def test_a_trainer_that_catches_ctrl_c_goes_on_with_the_same_batches(tmp_path):
    def train():
        def loader(fault):
            torch.manual_seed(0)
            return potluck.DataLoader(Deadly(fault), 2, num_workers=2)

        read = [next(batches := iter(loader(fault)))]
        with pytest.raises(KeyboardInterrupt):
            (tmp_path / "stepping").touch() or hang()
        assert describe([*read, *batches]) == describe(list(loader(None)))

    fault = Fault(tmp_path, [4], action=hang)
    with job(train) as trainer:
        wait_for_victim(fault)
        wait_until((tmp_path / "stepping").exists, "the trainer is in a step")
        os.killpg(trainer.pid, signal.SIGINT)
        trainer.join(60)
        assert trainer.exitcode == 0


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["the trainer", "the whole job"])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_preempted_job_saves_its_state_and_resumes(send, persistent, tmp_path):
    def loader(seed):
        torch.manual_seed(seed)
        return potluck.DataLoader(Deadly(), 2, True, num_workers=2, persistent_workers=persistent)

    def train():
        signals, read = [], []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        for batch in (running := loader(0)):
            read.append(batch)
            if len(read) == 2:
                (tmp_path / "stepping").touch()
                wait_until(lambda: signals, "the signal has come")
            if len(read) == 8:  # Past all that had been prefetched.
                torch.save({"read": read, "loader": running.state_dict()}, tmp_path / "saved")
                sys.exit(143)

    with job(train) as trainer:
        wait_until((tmp_path / "stepping").exists, "the trainer is in a step")
        send(trainer.pid, signal.SIGTERM)
        trainer.join(60)
        assert trainer.exitcode == 143
    saved, resumed = torch.load(tmp_path / "saved"), loader(1)
    resumed.load_state_dict(saved["loader"])
    assert describe([*saved["read"], *resumed]) == describe(list(loader(0)))


def test_ctrl_c_before_a_worker_is_set_up_is_silent(monkeypatch, tmp_path, capfd):
    fault = Fault(tmp_path, ["start"], action=lambda: signal.raise_signal(signal.SIGINT))
    monkeypatch.setitem(hooks, "worker forked", lambda: fault("start"))
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    loader = potluck.DataLoader(Made(int), None, num_workers=1)
    assert (list(loader), loader.stats().workers_replaced) == (list(range(8)), 1)
    assert "Traceback" not in capfd.readouterr().err
