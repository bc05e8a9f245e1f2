"""Workers, descriptors and memory go when their loader does."""

import gc
import os
import threading

import psutil
import pytest

import potluck
from potluck.machine.timeouts import timeouts
from tests.support.loader_datasets import Made, pid, wide
from tests.support.processes import is_gone, start_script, wait_until


def holdings():
    with open("/proc/self/maps") as maps:
        mapped = maps.read().count("potluck-batch")
    return psutil.Process().num_fds(), len(psutil.Process().children()), threading.active_count(), mapped


def wait_for_exits(pids):
    return wait_until(lambda: all(map(is_gone, pids)), "the workers are gone")


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_abandoned_iterators_leave_nothing(no_collector):
    loader = potluck.DataLoader(Made(wide, 100), 2, num_workers=2)
    next(iter(loader))
    before = holdings()
    for _ in range(20):
        assert next(iter(loader))[1].eq(1).all()
    wait_until(lambda: all(map(int.__le__, holdings(), before)), f"no more is held than {before}")


def test_workers_go_at_the_end_of_the_epoch():
    batches = iter(potluck.DataLoader(Made(pid), None, num_workers=2))
    assert wait_for_exits(set(batches))


def test_persistent_workers_go_with_their_loader(no_collector):
    pids = set(potluck.DataLoader(Made(pid), None, num_workers=2, persistent_workers=True))
    assert wait_for_exits(pids)


@pytest.mark.parametrize("argument", ["collate_fn", "worker_init_fn"])
def test_workers_go_with_an_owner_that_the_loader_refers_back_to(argument):
    class Module:
        def __init__(self):
            options = {"num_workers": 1, "persistent_workers": True, argument: self.method}
            self.loader = potluck.DataLoader(Made(pid), None, **options)

        def method(self, value):
            return value

    pids = set(Module().loader)
    gc.collect()
    assert wait_for_exits(pids)


def test_a_worker_stuck_in_a_sample_is_ended(monkeypatch):
    monkeypatch.setattr(timeouts, "worker_exit_s", 0.1)
    dataset = Made(lambda index: threading.Event().wait() if index else os.getpid())
    worker = next(iter(potluck.DataLoader(dataset, None, num_workers=1)))
    assert wait_for_exits([worker])


def test_workers_outlive_the_thread_that_started_them():
    made, loader = [], potluck.DataLoader(Made(int, 30), None, num_workers=2)
    thread = threading.Thread(target=lambda: made.append(iter(loader)))
    thread.start()
    thread.join()
    assert list(made[0]) == list(range(30))


def test_a_child_that_drops_an_iterator_leaves_the_parents_workers_alone():
    batches = iter(potluck.DataLoader(Made(wide, 20), num_workers=1))
    if (child := os.fork()) == 0:
        try:
            del batches
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert [int(batch.max()) for batch in batches] == list(range(20))


HALF_READ = """
    import multiprocessing, sys, threading, potluck
    from tests.support.loader_datasets import Made, wide

    multiprocessing.set_start_method("fork")
    for batch in potluck.DataLoader(Made(wide, 999), num_workers=2):
        break
    stuck = Made(lambda index: threading.Event().wait() if index > 3 else wide(index), 999)
    batches = iter(potluck.DataLoader(stuck, num_workers=4, share="exact"))
    kept = [next(batches) for _ in range(4)]
    persistent = potluck.DataLoader(Made(wide, 999), num_workers=2, persistent_workers=True)
    next(iter(persistent))
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    "killed", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["exits", "is killed"]
)
def test_a_script_with_half_read_loaders_ends_silently_with_its_workers(killed):
    with start_script(HALF_READ, PYTHONWARNINGS="ignore:This DataLoader will create") as script:
        try:
            pids = [int(word) for word in script.stdout.readline().split()]
            if killed:
                script.kill()
            _, errors = script.communicate(timeout=60)
        finally:
            script.kill()
    assert (errors, script.returncode) == ("", -9 if killed else 0)
    assert len(pids) >= 6
    wait_for_exits(pids)
