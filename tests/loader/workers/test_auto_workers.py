"""The workers of `num_workers="auto"`: how they share the work, fail and end, and the real controller."""

import gc
import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch

from potluck.loader.autoscale import autoscaler
from potluck.loader.autoscale.controller import Controller
from potluck.loader.autoscale.host import this_machine
from potluck.loader.workers import fork_server, memory_probe
from potluck.machine.cgroups import Room
from potluck.machine.fault_points import hooks
from potluck.machine.memory import private_memory
from potluck.stored.tunings import Setting, StoredResults, Traits
from tests.support.auto_loaders import ManualController, Tagged, auto_loader, family, pids, read_until
from tests.support.files import ROOT
from tests.support.loader_datasets import Made, wide
from tests.support.processes import is_gone, run_script, start_script, wait_until

MB = 1 << 20


@pytest.fixture
def manual(monkeypatch):
    return ManualController(monkeypatch)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = family()
    yield
    started = family() - before
    gc.collect()
    wait_until(lambda: all(map(is_gone, started)), "the loader's processes have gone")


def grown(batches, manual, count=3):
    manual.choose(count)
    return read_until(batches, lambda read: len(pids(read)) >= count, "all have worked")


@pytest.mark.parametrize("end", [list, lambda batches: batches._shutdown_workers(), None])
def test_the_memory_of_an_iterators_workers_is_forgotten_once_it_has_ended(manual, end):
    loader = auto_loader(Made(wide, 8))
    batches = iter(loader)
    next(batches)
    scaler = batches._autoscaler
    assert scaler.controller.footprints.held > 0
    if end:
        end(batches)
    else:
        del batches
    scaler.update(time.monotonic(), None, 1, is_applied=False)
    assert scaler.controller.footprints.held == 0


def test_the_others_carry_on_past_a_slow_sample_while_the_trainer_is_busy(manual):
    made, gate = multiprocessing.Value("i", 0), multiprocessing.Event()

    def make(index):
        if index == 1:
            gate.wait(60)
        with made.get_lock():
            made.value += 1
        return index

    manual.choose(2, 10)
    batches = iter(auto_loader(Made(make, 50)))
    assert next(batches) == 0
    wait_until(lambda: made.value == 20, "all else that is in flight has been made")
    gate.set()
    assert list(batches) == list(range(1, 50))


def test_an_error_comes_in_its_turn_and_the_next_batch_follows(manual):
    batches = iter(auto_loader(Made(lambda index: 6 // (index - 2), 4)))
    assert [next(batches), next(batches)] == [-3, -6]
    with pytest.raises(ZeroDivisionError, match="in DataLoader worker process"):
        next(batches)
    assert list(batches) == [6]


@pytest.mark.parametrize("prefetch", [1, 20])
def test_a_samplers_error_comes_in_its_turn(manual, prefetch):
    def sampler():
        yield from range(6)
        raise KeyError("no more")

    manual.choose(2, prefetch)
    read = []
    with pytest.raises(KeyError, match="no more"):
        read.extend(auto_loader(range(9), sampler=sampler()))
    assert read == list(range(6))


def test_a_failing_worker_init_fn_and_an_empty_dataset():
    with pytest.raises(ZeroDivisionError):
        list(auto_loader(range(4), worker_init_fn=lambda _: 1 / 0))
    assert list(auto_loader([])) == []


@pytest.mark.parametrize("number", [0, 2], ids=["first", "late"])
def test_a_killed_worker_is_replaced(manual, number):
    loader = auto_loader(Tagged())
    samples = grown(batches := iter(loader), manual)
    before = pids(samples)
    os.kill(next(sample["pid"] for sample in samples if sample["id"] == number), signal.SIGKILL)
    samples += read_until(batches, lambda read: read[-1]["pid"] not in before, "another has worked")
    assert [sample["index"] for sample in samples] == list(range(len(samples)))
    assert (samples[-1]["id"], loader.stats().workers_replaced) == (number, 1)


@pytest.mark.parametrize("how", ["can't start", "dies starting"])
def test_it_carries_on_when_no_worker_can_be_added(manual, monkeypatch, caplog, how):
    if how == "can't start":
        monkeypatch.setattr(fork_server.os, "dup", lambda _: os.close(-1))
    loader = auto_loader(Tagged(), worker_init_fn=lambda number: number > 1 and os._exit(3))
    monkeypatch.setattr(autoscaler, "usable_cpus", lambda: 2)
    batches = iter(loader)
    monkeypatch.setattr(fork_server.os, "dup", os.dup)
    manual.choose(4)
    samples = read_until(batches, lambda _: "can't add a worker" in caplog.text, "it says so")
    samples += read_until(batches, lambda _: loader.stats().workers == 2, "it counts those that it has")
    assert [sample["index"] for sample in samples] == list(range(len(samples)))
    assert ("Bad file descriptor" if how == "can't start" else "exit code 3") in caplog.text


def test_abandoned_iterators_leave_no_process_or_descriptor(manual):
    loader, started, counts = auto_loader(Tagged()), set(), []
    for _ in range(3):
        batches = iter(loader)
        grown(batches, manual)
        started |= family()
        del batches
        wait_until(lambda: all(map(is_gone, started)) and not family(), "all have gone")  # noqa: B023
        counts.append(psutil.Process().num_fds())
    wait_until(lambda: psutil.Process().num_fds() <= counts[0], "the descriptors are closed")


def test_two_iterators_of_one_loader(manual):
    loader = auto_loader(range(30))
    manual.choose(3)
    assert list(zip(loader, loader, strict=True)) == [(n, n) for n in range(30)]


def test_the_pinning_thread_follows_the_workers(manual, monkeypatch):
    monkeypatch.setattr("potluck.loader.iterator.pins_memory", lambda _: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    loader = auto_loader(Made(lambda index: time.sleep(0.003) or wide(index), 120), persistent_workers=True)
    for _ in range(2):
        for index, batch in enumerate(loader):
            manual.choose(1 + 3 * (index // 20 % 2))
            assert batch[0] == index + 1


@pytest.mark.slow
def test_a_killed_trainer_takes_its_fork_server_and_workers_with_it():
    source = """
        import pytest
        from tests.support.auto_loaders import *
        ManualController(pytest.MonkeyPatch()).choose(4)
        batches = iter(auto_loader(Tagged()))
        read_until(batches, lambda read: len(pids(read)) >= 4, "all have worked")
        print(*family(), flush=True)
        input()
    """
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with start_script(source, PYTHONPATH=paths) as trainer:
        started = list(map(int, trainer.stdout.readline().split()))
        trainer.kill()
        assert len(started) == 5
        wait_until(lambda: all(map(is_gone, started)), "all have gone")
        assert trainer.stderr.read() == ""


def test_it_grows_for_slow_storage_and_shrinks_for_a_slow_step():
    loader = auto_loader(Tagged(delay_s=0.03))
    batches = iter(loader)
    read_until(batches, lambda _: loader.stats().workers >= 4, "it has grown")
    read_until(batches, lambda _: time.sleep(0.15) or loader.stats().workers <= 2, "it has shrunk")


def test_it_starts_from_a_stored_answer_and_stores_its_own(home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StoredResults, "recall", lambda *_: Setting(3, 9))
        loader = auto_loader(Tagged(delay_s=0.03))
        read_until(iter(loader), lambda _: loader.stats().prefetch_factor == 9, "it has recalled")
    found = Traits(0.001, 0.01, 100), Setting(5, 3)
    monkeypatch.setattr(Controller, "settled_setting", lambda _: found)
    list(auto_loader(range(2)))
    stored = StoredResults(home.folder)
    assert wait_until(lambda: stored.recall(this_machine(), found[0]), "it is stored") == found[1]


def test_it_counts_the_cpus_of_its_mask_and_of_its_share(monkeypatch):
    seen = []
    monkeypatch.setattr(Controller, "decide", lambda _, now, limits, is_applied: seen.append(limits.cpus))
    monkeypatch.setattr(autoscaler, "allowed_cpus", lambda: frozenset(range(6)))
    monkeypatch.setattr(Controller, "wants", lambda *_: (100.0, 0))
    for quotas, cpus in [({}, 6), ({"docker": 5.0}, 5)]:
        monkeypatch.setattr(autoscaler, "cpu_quotas", quotas.copy)
        list(auto_loader(range(1)))
        assert seen[-1] == cpus
    both = zip(auto_loader(Tagged(), share="exact"), auto_loader(Tagged(), share="exact"), strict=True)
    read_until(both, lambda _: seen[-4:] == [2.5] * 4, "the server has divided the quota")


class Inheriting(Tagged):
    """Each sample makes its worker copy 2 MB of what it inherited, as reading Python strings does."""

    def __init__(self):
        super().__init__(delay_s=0.02)
        self.pages = torch.ones(128, 2 * MB, dtype=torch.uint8).numpy()

    def __getitem__(self, index):
        self.pages[index % len(self.pages)] = 2
        deadline = time.process_time() + 0.01
        while time.process_time() < deadline:
            pass
        return super().__getitem__(index)


def grow_within_a_limit():
    torch.multiprocessing.set_start_method("fork", force=True)  # The pages must be inherited.
    limit, peaks, workers = 200 * MB, [], set()

    def rooms():
        peaks.append(sum(map(private_memory, workers)))
        return [Room("machine", limit, max(0, limit - peaks[-1]))]

    def has_recycled(read):
        workers.add(read[-1]["pid"])
        return len(read) > 120

    autoscaler.rooms = rooms
    samples = read_until(
        iter(auto_loader(Inheriting())), has_recycled, "far more than the limit has been copied"
    )
    assert 50 * MB < max(peaks) < limit, peaks
    assert [sample["index"] for sample in samples] == list(range(len(samples)))


def copy_pages_and_measure():
    pages, probe = Inheriting().pages, memory_probe.MemoryProbe(rarity=10**9)
    if not (child := os.fork()):
        errors = []
        for page in pages[:50]:
            page[:] = 2
            errors.append(abs(probe.private() - private_memory(os.getpid())))
        os._exit(min(max(errors) // MB, 255))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) < 16


def test_copied_pages_count_without_waiting_for_the_next_exact_reading():
    run_script(
        "from tests.loader.workers.test_auto_workers import copy_pages_and_measure; copy_pages_and_measure()"
    )


def test_workers_that_grow_are_recycled_within_a_memory_limit():
    """In a new Python. A worker forked from this one's worn heap copies up to 80 MB just by starting."""
    run_script(
        "from tests.loader.workers.test_auto_workers import grow_within_a_limit; grow_within_a_limit()"
    )


def test_the_last_worker_is_not_recycled_before_another_can_start(monkeypatch):
    def refuse(*_):
        raise OSError("no more processes")

    ManualController(monkeypatch).choose(1)
    monkeypatch.setattr(Controller, "to_recycle", lambda _, active, limits: list(active))
    monkeypatch.setitem(hooks, "asking the fork server", refuse)
    assert [sample["index"] for sample in auto_loader(Tagged(100))] == list(range(100))


def test_a_worker_that_failed_to_start_and_had_no_task_raises_in_a_later_epoch(monkeypatch, tmp_path):
    def start(number):
        if number == 1:
            wait_until((tmp_path / "go").exists, "the first epoch is over")
            raise KeyError("not set up")

    ManualController(monkeypatch)
    monkeypatch.setattr(autoscaler, "usable_cpus", lambda: 2)
    loader = auto_loader(Tagged(20), worker_init_fn=start, persistent_workers=True)
    assert len(list(loader)) == 20
    (tmp_path / "go").touch()
    with pytest.raises(KeyError, match="not set up"):
        wait_until(lambda: not list(loader), "the second worker has taken a task")
