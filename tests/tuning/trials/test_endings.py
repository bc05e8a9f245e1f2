import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import get_worker_info

from potluck.machine.timeouts import timeouts
from tests.support.processes import is_gone, start_script, wait_until
from tests.support.tuning_datasets import Calling, Sleepy, Stream, Torch, both, tune


def test_an_error_in_the_step_is_the_callers_own():
    calls = iter(())
    with pytest.raises(StopIteration):
        tune(Torch(Sleepy(), 4), step=lambda _: next(calls))


def test_the_budget_ends_the_search():
    result = tune(Torch(Sleepy()), max_workers=8, seconds=0.001)
    assert len(result.trials) == 2
    assert not result.complete
    assert "time budget ended" in str(result)


def test_ctrl_c_gives_the_best_so_far():
    caller = os.getpid()

    def interrupt(_):
        if get_worker_info():
            os.kill(caller, signal.SIGINT)
            time.sleep(60)

    result = tune(Torch(Calling(interrupt, 10**8)))
    assert (result.num_workers, result.interrupted, result.gain) == (0, True, None)
    assert "Ctrl-C" in str(result)


@pytest.mark.slow
def test_a_killed_caller_takes_the_trial_with_it(tmp_path):
    source = """
        import os, time, potluck, torch
        from tests.support.tuning_datasets import QUICK, Calling
        def hang(_):
            if torch.utils.data.get_worker_info():
                print(os.getppid(), os.getpid(), flush=True)
                time.sleep(100)
        potluck.tune(torch.utils.data.DataLoader(Calling(hang)), **QUICK)
    """
    with start_script(source, PYTHONPATH=os.pathsep.join(sys.path), TMPDIR=str(tmp_path)) as script:
        pids = [int(word) for word in script.stdout.readline().split()]
        script.kill()
    assert len(pids) == 2
    wait_until(lambda: all(map(is_gone, pids)), "the trial and its worker are gone")


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (Torch(Sleepy(0)), "the dataset is empty"),
        (Torch(Stream(0), num_workers=1), "the dataset is empty"),
        (Torch(Sleepy(3), 4, drop_last=True), "drop_last discards all 3 samples, as batch_size is 4"),
        (Torch(Sleepy(3), sampler=[]), "the sampler gives no indices"),
    ],
)
def test_a_loader_without_batches_says_why(loader, message):
    with pytest.raises(ValueError, match=message):
        tune(loader)


@both
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_raises_is_named_with_its_traceback(cls, workers):
    def read_label(_):
        if bool(get_worker_info()) == workers:
            raise KeyError("label")

    with pytest.raises(RuntimeError, match=f"num_workers={workers}, .*failed: KeyError: 'label'$") as raised:
        tune(cls(Calling(read_label, 10**8)))
    assert "in read_label" in str(raised.value.__cause__)


def test_a_dataset_that_crashes_or_hangs_does_not_take_the_caller_along():
    with pytest.raises(RuntimeError, match="exited with status 3"):
        tune(Torch(Calling(lambda _: os._exit(3))))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.05 seconds"):
        tune(Torch(Calling(lambda _: time.sleep(60)), num_workers=1, timeout=0.05))


def test_a_dataset_that_retries_for_ever_times_out(monkeypatch):
    def retry(_):
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(60)

    monkeypatch.setattr(timeouts, "trial_batch_s", 0.2)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        tune(Torch(Calling(retry)))


@both
@pytest.mark.parametrize("workers", [0, 1])
def test_a_trial_starts_again_if_a_lock_was_held_at_its_fork(cls, workers, tmp_path):
    lock, met = threading.Lock(), tmp_path / "met"

    def read(_):
        if bool(get_worker_info()) == workers:
            met.touch()
            with lock:
                pass

    lock.acquire()
    holder = threading.Thread(
        target=lambda: (wait_until(met.exists, "a trial meets the lock"), lock.release())
    )
    holder.start()
    result = tune(cls(Calling(read, 10**8)))
    holder.join()
    assert {trial.num_workers for trial in result.trials if trial.rate} == {0, 1}


def test_a_lock_that_stays_held_is_reported(monkeypatch):
    monkeypatch.setattr(timeouts, "trial_lock_s", 0)
    with (lock := threading.Lock()), pytest.raises(RuntimeError, match="waits for a lock"):
        tune(Torch(Calling(lambda _: lock.acquire())))


def test_waiting_for_a_slow_thread_is_no_deadlock(monkeypatch):
    def read(index):
        if get_worker_info() and not waited:
            waited.append(ThreadPoolExecutor().submit(time.sleep, 1).result())

    waited = []
    monkeypatch.setattr(timeouts, "trial_lock_s", 0)
    assert tune(Torch(Calling(read, 10**8))).baseline.startup_s >= 1


def test_a_dataset_that_raises_a_base_exception_does_not_hang_the_caller():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(RuntimeError, match="exited with status 1"):
        tune(Torch(Calling(interrupt)))


@pytest.mark.parametrize(
    "options",
    [
        {"search": "best"},
        {"step": -1},
        {"step": "0.1"},
        {"device": "gpu"},
        {"device": "cuda:99"},
        {"memory": "lots"},
        {"memory": 8},
        {"memory": 0},
        {"seconds": float("nan")},
        {"trial_seconds": 0},
        {"max_workers": -1},
        {"max_prefetch": 1.5},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        tune(Torch(Sleepy()), **options)


def test_only_a_loader_can_be_tuned():
    with pytest.raises(TypeError, match="but got Sleepy"):
        tune(Sleepy())
