"""The C of the stack sampler. It is loaded by its path, so that these tests run without torch."""

import importlib.machinery
import importlib.util
import os
import random
import struct
import sys
import threading
import time
from pathlib import Path

import pytest

import potluck

_folder = Path(potluck.__file__).parent / "loader/fetch/stacks"
native = importlib.util.module_from_spec(importlib.machinery.PathFinder.find_spec("_native", [str(_folder)]))

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/thread-self/syscall"), reason="no stacks to sample")

RUNNING, STORAGE, SLEEP, LOCK, PEER = range(5)


def sampled(work, count=5):
    """Repeat the work until so many stacks were seen within it. Return each one's wait and calls."""
    sampler, found, deadline = native.Sampler(sys._getframe().f_code), [], time.monotonic() + 60
    while len(found) < count:
        assert time.monotonic() < deadline
        sampler.resume()
        work()
        sampler.pause()
        found += [(one[0], list(struct.iter_unpack("NNN", one[1:]))) for one in sampler.take()[1] if one[1:]]
    return found


def commonest(values):
    return max(values, key=values.count)


def sampling_threads():
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        try:
            names.append(path.read_text())
        except OSError:
            continue
    return names.count("potluck-sampler\n")


class Holder:
    def __call__(self):
        sum(range(300_000))  # It never releases the interpreter's lock.


def test_a_call_that_holds_the_interpreters_lock_is_seen_with_its_line_and_class():
    code, offset, cls = commonest([calls[0] for _, calls in sampled(Holder())])
    real = Holder.__call__.__code__
    file, name, first, table = native.describe_code(code)
    assert (code, file, first) == (id(real), real.co_filename, real.co_firstlineno)
    assert name.endswith("__call__")
    assert table.startswith(real.co_linetable)
    assert [line for start, end, line in real.co_lines() if start <= offset < end] == [first + 1]
    assert native.describe_type(cls) == "Holder"


def _read_a_pipe():
    with os.popen("sleep 0.05") as pipe:
        pipe.read()


@pytest.mark.parametrize(
    ("work", "wait"),
    [
        (Holder(), RUNNING),
        (lambda: time.sleep(0.05), SLEEP),
        (lambda: threading.Event().wait(0.05), LOCK),
        (_read_a_pipe, PEER),
    ],
)
def test_kinds_of_waiting_are_told_apart(work, wait):
    assert commonest([found for found, _ in sampled(work, 15)]) == wait


def test_frames_and_code_may_be_freed_while_they_are_read():
    source = "def down(n):\n    yield from down(n - 1) if n else [type('Gone', (), {})()]\nlist(down(90))"

    def churn():
        for _ in range(20):
            exec(source, {})

    for _, calls in sampled(churn, 30):
        assert len(calls) <= 64
        for code, _, cls in calls:
            assert len(native.describe_code(code) or "four") == 4
            assert isinstance(native.describe_type(cls), str)


def test_any_address_may_be_described():
    chance, things = random.Random(0), [None, "text", b"bytes", 1.5, [], object()]
    for address in [0, 1, 2**64 - 8, *map(id, things), *(chance.getrandbits(47) for _ in range(500))]:
        assert native.describe_code(address) is None
        assert isinstance(native.describe_type(address), str)


def test_the_thread_and_its_descriptor_go_with_the_sampler():
    threads, descriptors = sampling_threads(), len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        sampled(Holder(), 1)
    assert sampling_threads() <= threads + 1  # Linux may list a thread for a moment after it was joined.
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_each_new_thread_is_followed():
    def wait_in_a_thread():
        sampler.resume()
        while SLEEP not in [stack[0] for stack in sampler.take()[1]]:
            time.sleep(0.05)

    sampler = native.Sampler(wait_in_a_thread.__code__)
    for _ in range(3):
        (thread := threading.Thread(target=wait_in_a_thread, daemon=True)).start()
        thread.join(30)
        assert not thread.is_alive()
        sampler.take()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_can_use_and_free_a_sampler_that_was_running():
    sampler = native.Sampler(sys._getframe().f_code)
    sampler.resume()
    if not (child := os.fork()):
        try:
            sampler.take()
            sampler.resume()
            while not sampler.take()[0]:
                time.sleep(0.01)
            del sampler
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
