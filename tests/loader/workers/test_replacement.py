"""A worker that dies or gets stuck is replaced, and the batches are those of an undisturbed run."""

import itertools
import multiprocessing
import os
import random
import select
import signal
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import potluck
from potluck.loader import auto
from potluck.loader.batches.packing import fingerprint
from potluck.machine.fault_points import hooks
from potluck.machine.timeouts import timeouts
from tests.support.auto_loaders import ManualController, family
from tests.support.dying import Deadly, Fault, be_killed, hang
from tests.support.loader_datasets import Made, Stream, identity, pid, wide
from tests.support.parity import describe, record
from tests.support.processes import is_gone, wait_until

DIFFERS = "no longer bit for bit"
BOTH = pytest.mark.parametrize("workers", [2, "auto"])


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    ManualController(monkeypatch)
    monkeypatch.setattr("potluck.loader.autoscale.autoscaler.usable_cpus", lambda: 2)


def assert_undisturbed(build, fault, caplog, reference=potluck.DataLoader, **how):
    """`build(loader_class, fault)` makes a loader."""
    _, expected = record(reference, lambda cls: build(cls, None), **how)
    loader, actual = record(potluck.DataLoader, lambda cls: build(cls, fault), **how)
    assert actual == expected
    assert loader.stats().workers_replaced == len(fault.victims) > 0
    assert DIFFERS not in caplog.text
    return loader


def kill(*pids):
    for one in pids:
        os.kill(one, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)), "they are dead")


def kill_and_await_replacement(batches, number):
    old = batches._workers[number]
    batches._group.kill(number)
    while (new := batches._workers[number]) is old or new.pid is None:
        batches._receive(0.01)


def read_all(batches):
    """With each error's text in its place."""
    read = []
    while True:
        try:
            read.append(next(batches))
        except StopIteration:
            return read
        except RuntimeError as error:
            read.append(str(error))
            assert len(read) < 99, read[-1]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_batches_are_torchs(persistent, tmp_path, caplog):
    keys = [0, 7, 8, 9, 23]  # The first, two in one batch and one in the next, and the last.

    def build(cls, fault):
        return cls(Deadly(fault), 3, num_workers=2, persistent_workers=persistent)

    assert_undisturbed(build, Fault(tmp_path, keys), caplog, DataLoader, epochs=1 + persistent)
    assert caplog.text.count("has died (SIGKILL)") == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_the_batches_of_auto(persistent, tmp_path, caplog):
    def build(cls, fault):
        return cls(Deadly(fault), 3, True, num_workers="auto", persistent_workers=persistent)

    assert_undisturbed(build, Fault(tmp_path, [2, 19]), caplog, epochs=1)


def test_under_shared_order_each_sample_comes_once_with_its_own_draws(tmp_path, caplog):
    def samples(fault):
        torch.manual_seed(0)
        loader = potluck.DataLoader(Deadly(fault), 3, True, num_workers=2, share="order", collate_fn=identity)
        return describe(sorted(itertools.chain.from_iterable(loader), key=lambda sample: sample[0]))

    fault = Fault(tmp_path, [2, 19])
    assert samples(fault) == samples(None)
    assert (len(fault.victims), DIFFERS in caplog.text) == (2, False)


@pytest.mark.parametrize(
    ("workers", "action"), [(2, lambda: os._exit(0)), ("auto", lambda: signal.raise_signal(signal.SIGINT))]
)
def test_any_way_of_ending_and_any_stage(workers, action, tmp_path, caplog):
    def build(cls, fault):
        trigger, batches = fault or str, itertools.count()

        def collate(samples):
            trigger(f"collate {next(batches)}")
            return default_collate(samples)

        return cls(Deadly(), 3, num_workers=workers, collate_fn=collate, worker_init_fn=trigger)

    assert_undisturbed(build, Fault(tmp_path, [0, "collate 2"], action=action), caplog, epochs=1)


def test_a_worker_whose_exit_is_held_up_by_a_thread(tmp_path, monkeypatch):
    def interrupt():
        threading.Thread(target=hang).start()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(timeouts, "worker_exit_s", 0)
    loader = potluck.DataLoader(Deadly(Fault(tmp_path, [4], action=interrupt)), 3, num_workers=1, timeout=20)
    assert (len(list(loader)), loader.stats().workers_replaced) == (8, 1)


@pytest.mark.parametrize(
    ("method", "persistent"), [("spawn", False), pytest.param("forkserver", True, marks=pytest.mark.slow)]
)
def test_start_methods(method, persistent, tmp_path, caplog):
    multiprocessing.set_forkserver_preload(["potluck.loader.dataloader"])

    def build(cls, fault):
        context = method if fault else "fork"
        return cls(
            Deadly(fault), 3, num_workers=1, multiprocessing_context=context, persistent_workers=persistent
        )

    assert_undisturbed(build, Fault(tmp_path, [10]), caplog, DataLoader, epochs=1 + persistent)


@BOTH
def test_out_of_order_each_batch_comes_once(workers, tmp_path):
    loader = potluck.DataLoader(Deadly(Fault(tmp_path, [4, 17])), 3, num_workers=workers, in_order=False)
    assert sorted(batch[0].tolist() for batch in loader) == torch.arange(24).view(8, 3).tolist()
    assert loader.stats().workers_replaced == 2


@BOTH
def test_skipped_samples_are_counted_once(workers, tmp_path, caplog):
    class Patchy(Deadly):
        def make(self, index):
            return super().make(index) if index % 6 else 1 / 0

    def build(cls, fault):
        return cls(Patchy(fault), 3, num_workers=workers, on_error="skip")

    assert assert_undisturbed(build, Fault(tmp_path, [13]), caplog, epochs=1).stats().skipped == 4


def test_after_a_batch_that_raised(tmp_path, caplog):
    class Patchy(Deadly):
        def make(self, index):
            return super().make(index), 1 / (index - 4)

    assert_undisturbed(
        lambda cls, fault: cls(Patchy(fault), 3, num_workers=1), Fault(tmp_path, [7]), caplog, DataLoader
    )


class Counting(Deadly):
    count = 0

    def make(self, index):
        self.count += 1
        return super().make(index), self.count


class Saving(Counting):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_state_from_after_one_death_resumes_through_another(tmp_path, caplog):
    def build(cls, *keys):
        torch.manual_seed(0)
        return cls(Saving(Fault(tmp_path, keys)), 2, num_workers=2)

    first, second = build(potluck.DataLoader, 5), build(potluck.DataLoader, 13, 21)
    read = list(itertools.islice(first, 6))
    second.load_state_dict(first.state_dict())
    assert describe([*read, *second]) == describe(list(build(DataLoader)))
    assert (first.stats().workers_replaced, second.stats().workers_replaced) == (1, 2)
    assert DIFFERS not in caplog.text


def test_an_auto_loader_with_persistent_workers_gives_its_state_in_an_epoch():
    first, second = (
        potluck.DataLoader(range(20), None, num_workers="auto", persistent_workers=True) for _ in range(2)
    )
    read = list(itertools.islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert [*read, *second] == list(range(20))


@pytest.mark.parametrize(
    ("workers", "limit", "method"),
    [(2, 2, None), (2, None, None), ("auto", None, None), (1, None, "spawn"), (1, None, "forkserver")],
)
def test_persistent_workers_are_replaced_with_the_dataset_that_they_had(workers, limit, method, caplog):
    def run(is_deadly):
        def between(loader, epoch):
            loader.dataset.epoch += 1
            if is_deadly:
                kill(*(worker.pid for worker in loader._iterator._workers if worker.pid))

        options = {"num_workers": workers, "persistent_workers": True, "multiprocessing_context": method}
        return record(potluck.DataLoader, lambda cls: cls(Deadly(), 3, **options), 2, limit, between)

    loader, events = run(True)
    assert events == run(False)[1]
    assert loader.stats().workers_replaced > 0
    assert DIFFERS not in caplog.text


@BOTH
def test_the_fork_server_may_die_as_well(workers):
    others = family()
    loader = potluck.DataLoader(Made(wide, 12), 2, num_workers=workers, persistent_workers=True)
    expected = describe(list(loader))
    for _ in range(2):
        kill(*family() - others)
        assert describe(list(loader)) == expected


def test_a_worker_that_is_slow_to_end_is_not_taken_for_its_replacement(monkeypatch):
    def start_as_it_ends(sock):
        hooks["asking the fork server"] = None
        os.kill(slow, signal.SIGKILL)
        select.select([sock], [], [], 60)  # The fork server has said so.

    monkeypatch.setattr(timeouts, "worker_reap_s", 0)
    loader = potluck.DataLoader(range(4), None, num_workers=1, persistent_workers=True)
    list(loader)
    kill_and_await_replacement(batches := loader._iterator, 0)
    slow = batches._workers[0].pid
    os.kill(slow, signal.SIGSTOP)
    monkeypatch.setattr(batches._workers[0], "kill", lambda: None)
    monkeypatch.setitem(hooks, "asking the fork server", start_as_it_ends)
    kill_and_await_replacement(batches, 0)
    assert batches._workers[0].pid != slow
    assert (list(loader), loader.stats().workers_replaced) == ([0, 1, 2, 3], 2)


def test_a_worker_that_dies_with_a_task_that_it_has_not_recorded(tmp_path, monkeypatch):
    fault = Fault(tmp_path, [3])
    monkeypatch.setitem(hooks, "task taken", lambda queued: fault(queued.task.number))
    assert list(potluck.DataLoader(range(20), None, num_workers="auto")) == list(range(20))
    assert fault.victims


class OwnGenerator(Deadly):
    def __init__(self, fault):
        super().__init__(fault)
        self.generator = random.Random(0)

    def make(self, index):
        return index, torch.full((100_000,), self.generator.random())


@pytest.mark.parametrize(("dataset", "workers"), [(Counting, "auto"), (OwnGenerator, 2)])
def test_state_that_is_lost_with_a_worker_brings_a_warning(dataset, workers, tmp_path, caplog):
    loader = potluck.DataLoader(dataset(Fault(tmp_path, [20])), 2, num_workers=workers)
    loader.dataset.length = 40
    if workers == "auto":  # Or the one that dies may have made only one batch, which would come out alike.
        loader.worker_init_fn = lambda number: number and hang()
    indices = [batch[0][0] if dataset is Counting else batch[0] for batch in itertools.islice(loader, 20)]
    assert torch.cat(indices).tolist() == list(range(40))
    assert caplog.text.count(DIFFERS) == 1


def test_a_replacement_that_takes_a_task_from_the_queue_first_is_still_checked(tmp_path, monkeypatch, caplog):
    def wait_for_a_task(group, serial):
        wait_until(lambda: group.positions()[serial].task >= 0, "it has taken a task")

    monkeypatch.setitem(hooks, "replacement started", wait_for_a_task)
    loader = potluck.DataLoader(Deadly(Fault(tmp_path, [4])), 2, num_workers="auto")
    loader.dataset.length, loader.worker_init_fn = 40, lambda number: number and hang()
    loader.collate_fn = lambda samples: os.getpid()
    assert len(list(itertools.islice(loader, 19))) == 19
    assert DIFFERS in caplog.text


def test_what_the_trainer_does_to_a_batch_is_no_difference(tmp_path, caplog):
    loader = potluck.DataLoader(Deadly(Fault(tmp_path, [12])), 3, num_workers=1, prefetch_factor=1)
    for batch in loader:
        batch[2].zero_()
    assert loader.stats().workers_replaced == 1
    assert DIFFERS not in caplog.text


def test_a_fingerprint_sees_any_one_sample_of_a_large_batch():
    batch = torch.zeros(256, 3, 32, 32).numpy()
    seen = {fingerprint(memoryview(b""), [batch.data.cast("B")])}
    for sample in batch:
        sample += 1
        seen.add(fingerprint(memoryview(b""), [batch.data.cast("B")]))
    assert len(seen) == 257


@BOTH
@pytest.mark.parametrize(
    ("action", "words"),
    [
        (be_killed, ["is killed by signal: Killed", "SIGKILL", "held at least", "This job's limit is"]),
        (lambda: os._exit(3), ["exited unexpectedly with exit code 3"]),
    ],
    ids=["killed", "exits"],
)
def test_a_sample_that_kills_twice_is_an_error_in_its_turn(workers, action, words, tmp_path):
    fault = Fault(tmp_path, [107], times=9, action=action)
    loader = potluck.DataLoader(Deadly(fault), 3, sampler=range(100, 115), num_workers=workers)
    read = read_all(iter(loader))
    error = read.pop(2)
    assert all(word in error for word in ["DataLoader worker (pid", "loading index 107", *words]), error
    assert [int(batch[0][0]) for batch in read] == [100, 103, 109, 112]
    assert len(fault.victims) == 2


def test_a_collation_that_kills_twice_names_the_batch():
    loader = potluck.DataLoader(range(4), 2, num_workers=1, collate_fn=lambda b: b[0] or be_killed())
    error, batch = read_all(iter(loader))
    assert ("the batch of the indices [0, 1]" in error, batch) == (True, 2)


def test_a_last_batch_that_now_kills_is_not_insisted_on(tmp_path, caplog):
    def make(index):
        if index == 2:
            fault(index)
        if index == 1 and fault.victims:
            be_killed()
        return index

    fault = Fault(tmp_path, [2])
    assert list(potluck.DataLoader(Made(make, 4), None, num_workers=1)) == [0, 1, 2, 3]
    assert "goes on without that check" in caplog.text


@BOTH
def test_workers_that_always_die_while_starting(workers):
    batches = iter(potluck.DataLoader(range(4), num_workers=workers, worker_init_fn=lambda _: os._exit(3)))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"exit code 3\. 3 in a row have died while starting"):
            next(batches)


def test_deaths_of_a_worker_that_never_gets_a_task_do_not_add_up():
    loader = potluck.DataLoader([7], None, num_workers=2, persistent_workers=True)
    for _ in range(8):  # So many in one epoch would be an error.
        assert list(loader) == [7]
        kill_and_await_replacement(loader._iterator, 1)
    assert list(loader) == [7]


def test_no_process_can_be_started(tmp_path, monkeypatch):
    def refuse():
        raise BlockingIOError("no more processes")

    batches = iter(potluck.DataLoader(Deadly(Fault(tmp_path, [0])), num_workers=1))
    monkeypatch.setattr(os, "fork", refuse)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"killed by signal.*No other could be.*no more processes"):
            next(batches)


def test_a_stream_raises_after_its_finished_batches_and_says_why():
    class Dying(IterableDataset):
        def __iter__(self):
            return (be_killed() if number == 2 else number for number in range(9))

    batches = iter(potluck.DataLoader(Dying(), None, num_workers=1))
    assert [next(batches), next(batches)] == [0, 1]
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=r"^DataLoader worker \(pid \d+\) is killed.*place in the Iter"
        ):
            next(batches)


def test_a_worker_whose_stream_has_ended_is_not_missed():
    batches = iter(potluck.DataLoader(Stream((0, 20)), None, num_workers=2))
    next(batches)
    kill(batches._workers[0].pid)
    assert len(list(batches)) == 19


def test_replacing_leaves_nothing_behind(tmp_path):
    def held():
        with open("/proc/self/maps") as maps:
            return psutil.Process().num_fds(), len(family()), maps.read().count("potluck-")

    list(potluck.DataLoader(Made(pid), num_workers=1))
    before, fault = held(), Fault(tmp_path, [0, 9, 18])
    assert sum(1 for _ in potluck.DataLoader(Deadly(fault), 2, num_workers=2)) == 12
    wait_until(lambda: all(map(int.__le__, held(), before)), f"no more is held than {before}")
    assert not any(map(psutil.pid_exists, fault.victims))


@BOTH
@pytest.mark.parametrize("times", [1, 9], ids=["once", "for ever"])
def test_a_sample_that_blocks_is_named_and_its_worker_replaced(workers, times, tmp_path):
    fault = Fault(tmp_path, [107], times, hang)
    loader = potluck.DataLoader(Deadly(fault), 3, sampler=range(100, 115), num_workers=workers, timeout=0.4)
    read = read_all(iter(loader))
    errors = [item for item in read if isinstance(item, str)]
    assert all(error.startswith("DataLoader timed out after 0.4 seconds") for error in errors)
    assert any("loading index 107. The worker is replaced" in error for error in errors)
    assert any("index 107. That batch is given up" in error for error in errors) == (times > 1)
    firsts = [int(item[0][0]) for item in read if not isinstance(item, str)]
    assert firsts == [first for first in range(100, 115, 3) if first != 106 or times == 1]
    wait_until(lambda: all(map(is_gone, fault.victims)), "the stuck workers have gone")


def test_a_trainer_that_is_held_up_takes_no_worker_for_stuck(tmp_path, monkeypatch):
    def make(index):
        (tmp_path / "busy").touch()
        wait_until((tmp_path / "go").exists, "it is released")
        return index

    def hold_up_once():
        if lost_s:
            (tmp_path / "go").touch()
        else:
            wait_until((tmp_path / "busy").exists, "a worker is in a sample")
            lost_s.append(100)

    lost_s = []
    monkeypatch.setattr(auto, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(lost_s)))
    monkeypatch.setitem(hooks, "waiting for a batch", hold_up_once)
    loader = potluck.DataLoader(Made(make, 2), None, num_workers="auto", timeout=60)
    assert (list(loader), loader.stats().workers_replaced) == ([0, 1], 0)


def test_a_streams_worker_outlives_a_timeout(tmp_path):
    class Late(IterableDataset):
        def __iter__(self):
            wait_until((tmp_path / "go").exists, "it is released")
            yield get_worker_info().id

    batches = iter(potluck.DataLoader(Late(), None, num_workers=1, timeout=0.1))
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 0.1 seconds$"):
        next(batches)
    (tmp_path / "go").touch()
    batches._timeout = 60
    assert list(batches) == [0]


@BOTH
def test_ctrl_c_during_a_replacement_is_raised_after_it_and_the_loader_goes_on(monkeypatch, workers):
    loader = potluck.DataLoader(range(100), 2, num_workers=workers, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    kill(batches._workers[0].pid)
    with monkeypatch.context() as patch:
        patch.setitem(hooks, "recovering", lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            list(batches)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [list(range(100))] * 2


def test_auto_goes_on_when_its_fork_server_dies_while_the_last_workers_retire():
    batches = iter(potluck.DataLoader(range(400), 2, num_workers="auto", persistent_workers=True))
    first = next(batches)
    for serial in batches._group.active:
        batches._group.retire(serial)
    kill(batches._group._children[-1].pid)
    assert torch.cat([first, *batches]).tolist() == list(range(400))
