"""What reading ahead must never do: give old bytes, touch other files, outgrow its budget, or hang."""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import shutil
import signal
import sqlite3
import struct
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import soundfile
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, ToTensor

import potluck
from potluck.ahead import opens
from potluck.ahead.pace import FEWEST
from potluck.ahead.reads import MOST_OPEN
from potluck.context.counters import Counters
from potluck.loader.fetch.fetcher import Fetcher, FetchOptions
from potluck.machine.timeouts import timeouts
from tests.support.file_datasets import COUNT, Listed, loading, pixels, write_files
from tests.support.files import picture
from tests.support.mounts import mounted_by_fuse
from tests.support.parity import assert_same, describe
from tests.support.processes import wait_until

WRITING = "reading ahead: the dataset writes files, or starts programs"


def open_under(folder):
    links = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
    return [link for link in links if link.startswith(f"{folder}/")]


def is_reading():
    """The threads end after an idle second."""
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text())
    return "potluck-reader\n" in names


def replace(source, target):
    shutil.copy(source, f"{target}.new")
    os.replace(f"{target}.new", target)


WRITERS = {
    "in place": shutil.copyfile,
    "by renaming": replace,
    "in C": lambda source, target: cv2.imwrite(target, cv2.imread(source)),
    "by a program": lambda source, target: subprocess.run(["cp", "--remove-destination", source, target]),
}


@pytest.mark.parametrize(("writer", "is_remote"), [("by renaming", False), *((it, True) for it in WRITERS)])
def test_a_dataset_that_writes_its_files_gets_the_new_bytes(tmp_path, always, mount, writer, is_remote):
    """The files' sizes stay the same, and the mount goes on showing their old times."""
    source, data = (write_files(tmp_path / name, 24, ["bmp"]) for name in ("new", "data"))
    if (
        is_remote
        and writer == "in C"
        and psutil.disk_usage(tmp_path).total == psutil.disk_usage("/dev/shm").total
    ):
        pytest.skip("writes to memory are not counted")
    root = mount(data).folder if is_remote else data

    def load(path):
        if (name := os.path.basename(path)) >= "012":
            WRITERS[writer](f"{source}/all/{name}", f"{data}/all/{name}")
        return pixels(path)

    def build(cls):
        for number in range(12, 24):
            picture(99, 160, 120).save(data / f"all/{number:03}.bmp")
            with open(data / f"all/{number:03}.bmp") as written:
                os.fsync(written)
        return cls(Listed(root, load, "bmp", 24), 8, num_workers=1)

    stats = assert_same(build, epochs=1).stats()
    assert 0 < stats.read_ahead <= 10
    assert WRITING in stats.left_alone


@pytest.mark.parametrize("workers", [0, 1])
def test_files_that_the_trainer_rewrites_between_epochs_are_read_anew(tmp_path, always, mount, workers):
    """A sealed folder checks no status. The first epoch is left unfinished, with its reads unused."""
    root, chain = mount(write_files(tmp_path)).folder, Compose([ToTensor()])
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader = potluck.DataLoader(ImageFolder(root, chain), 8, **options)
    next(iter(loader))
    for number, path in enumerate(sorted(tmp_path.glob("all/*"))):
        size = path.stat().st_size  # The mount goes on showing it.
        picture(100 + number, 160, 120).save(path, quality=5)
        os.truncate(path, size)
    expected = torch.utils.data.DataLoader(ImageFolder(tmp_path, chain), 8)
    assert describe(list(loader)) == describe(list(expected))
    assert loader.stats().read_ahead >= COUNT - 8


def picture_of(number):
    return lambda path: picture(number, 160, 120).save(path)


def sound_of(number):
    return lambda path: soundfile.write(path, np.full(20_000, number, np.int16), 8000)


def partly(write):
    return lambda path: (write(path), os.truncate(path, 5044))


def renamed(write):
    return lambda path: (write(new := path.with_stem("new")), os.replace(new, path))


CHANGES = {  # How a file is made at first, and how another process then changes it.
    "rewritten": lambda make: (make(1), make(2)),
    "completed": lambda make: (partly(make(2)), make(2)),
    "replaced": lambda make: (make(1), renamed(make(2))),
    "created": lambda make: (os.remove, make(2)),
}
READERS = {
    "Pillow": (pixels, "bmp", picture_of),
    "OpenCV": (lambda path: cv2.imread(path), "png", picture_of),
    "soundfile": (lambda path: soundfile.read(path)[0], "wav", sound_of),
    "marked": (potluck.shared(lambda path: np.fromfile(path, np.uint8)), "bmp", picture_of),
}


@pytest.mark.parametrize(("reader", "is_remote"), [("Pillow", False), *((it, True) for it in READERS)])
def test_a_dataset_that_waits_for_another_process_gets_what_it_wrote(
    tmp_path, always, mount, reader, is_remote
):
    """It waits on shared memory, which no system call shows, once each file has been looked for."""
    read, suffix, make = READERS[reader]
    data = write_files(tmp_path, 16, [suffix])
    changes = {data / f"all/{8 + n:03}.{suffix}": change(make) for n, change in enumerate(CHANGES.values())}
    for path, (first, _) in changes.items():
        first(path)
    root, stage = mount(data).folder if is_remote else data, multiprocessing.RawValue("i")

    def load(path):
        if path == dataset.paths[8]:
            wait_until(lambda: len(open_under(root)) == 7 and not is_reading(), "all have been read")
            stage.value = 1
            while stage.value == 1:
                pass
        return read(path)

    dataset = Listed(root, load, suffix, 16)
    batches = iter(loader := potluck.DataLoader(dataset, 16, num_workers=1, collate_fn=list))
    try:
        wait_until(lambda: stage.value, "the dataset waits")
        for path, (_, then) in changes.items():
            then(path)
    finally:
        stage.value = 2
    assert describe(next(batches)) == describe(list(Listed(data, read, suffix, 16)))
    assert 4 <= loader.stats().read_ahead <= 16 - 2 - len(changes)


def test_a_file_that_has_just_changed_is_not_used(tmp_path, always, monkeypatch):
    """Its next change might get the same times."""
    monkeypatch.setattr(timeouts, "file_settle_s", 3600)
    assert assert_same(loading(Listed(write_files(tmp_path))), epochs=1).stats().read_ahead == 0


def test_no_file_is_used_from_a_mount_that_keeps_no_times(tmp_path, always):
    with mounted_by_fuse(tmp_path / "mount", write_files(tmp_path / "data", 16)) as root:
        assert assert_same(loading(Listed(root, count=16)), epochs=1).stats().read_ahead == 0


def test_no_read_outlives_its_epoch(tmp_path, always):
    dataset = Listed(write_files(tmp_path))
    fetcher = Fetcher(dataset, FetchOptions(False, True, list, False, (1, 0), read_ahead=1 << 30))
    fetcher.ahead.upcoming = lambda place: None if place else [4, 5]
    for restart in (fetcher.start_epoch, lambda: fetcher.resume(None)):
        fetcher.start_epoch()
        fetcher.fetch([0, 1, 2, 3], None, None, Counters())
        wait_until(lambda: len(open_under(tmp_path)) == 2, "the next task has been read")
        restart()
        wait_until(lambda: not open_under(tmp_path), "its reads have been dropped")


class Alarm(TimeoutError):
    pass


@pytest.mark.parametrize("way", ["folder", *READERS])
def test_a_datasets_own_timeout_ends_its_wait_for_a_read(tmp_path, mount, always, way):
    read, suffix = READERS[way][:2] if way in READERS else (lambda path: folder.loader(path), "jpg")
    slow = mount(write_files(tmp_path, 8, [suffix]))
    folder, held = ImageFolder(tmp_path) if way == "folder" else None, slow.hold(f"all/005.{suffix}")

    def ring(*_):
        raise Alarm

    def load(path):
        if path == dataset.paths[5]:
            signal.signal(signal.SIGALRM, ring)
            wait_until(lambda: not held.read_text(), "the read is stuck")
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            return read(path) is None
        except Alarm:
            return True

    dataset = Listed(slow.folder, load, suffix, 8)
    batch = next(iter(potluck.DataLoader(dataset, 8, num_workers=1)))
    held.unlink()
    assert batch.nonzero().tolist() == [[5]]


def test_a_datasets_own_timeout_ends_the_decoding_of_a_copy(tmp_path, always):
    def ring(number, frame):
        raise Alarm

    def slow_reader(path):
        if path.startswith("/proc/"):
            signal.signal(signal.SIGUSR2, ring)
            signal.raise_signal(signal.SIGUSR2)

    dataset = Listed(write_files(tmp_path), lambda path: [opens.from_memory(slow_reader, path)(path), 0][1])
    with pytest.raises(Alarm):
        list(potluck.DataLoader(dataset, 8, num_workers=1))


def is_locked(path):
    """Whether this process has a POSIX lock on a file."""
    return f" {os.getpid()} " in "".join(
        line for line in Path("/proc/locks").read_text().splitlines() if f":{os.stat(path).st_ino} " in line
    )


@pytest.mark.parametrize("locked", ["the file of the sample before", "a wrong guess"])
def test_a_lock_is_never_dropped(tmp_path, always, locked):
    def load(path):
        number = dataset.paths.index(path)
        if locked == "a wrong guess" and number >= 4:
            wait_until(lambda: not is_reading(), "all have been read")
            fcntl.lockf(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
            return all(map(is_locked, dataset.paths[4 : number + 1]))
        with open(dataset.paths[number - 1], "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH)
            time.sleep(0.005)
            was_kept = is_locked(file.name)
        return was_kept and cv2.imread(path) is not None

    dataset = Listed(write_files(tmp_path), load, count=16)
    [batch] = list(loader := potluck.DataLoader(dataset, 16, num_workers=1))
    assert batch.all()
    assert loader.stats().read_ahead >= 2


READ_LOCK = struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 0, 0, 0)
LOCKERS = {
    "lockf": lambda fd: fcntl.lockf(fd, fcntl.LOCK_SH),
    "fcntl": lambda fd: fcntl.fcntl(fd, fcntl.F_SETLK, READ_LOCK),
    "C": lambda fd: ctypes.CDLL(None).fcntl(fd, fcntl.F_SETLK, READ_LOCK),
}


@pytest.mark.parametrize("how", LOCKERS)
def test_a_lock_that_is_taken_after_the_decode_is_kept(tmp_path, always, how):
    def load(path):
        cv2.imread(path)
        if path == dataset.paths[5]:
            LOCKERS[how](os.open(path, os.O_RDONLY))
        return is_locked(dataset.paths[5])

    dataset = Listed(write_files(tmp_path, 8), load, count=8)
    [batch] = list(loader := potluck.DataLoader(dataset, 8, num_workers=1))
    assert batch.tolist() == [False] * 5 + [True] * 3
    assert loader.stats().read_ahead >= 4


@pytest.mark.parametrize("suffix", ["db", "jpg"])
def test_a_guess_that_is_a_database_keeps_its_lock(tmp_path, always, suffix):
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('begin exclusive')"
    dataset, connections = Listed(write_files(tmp_path, 16), count=16), []
    database = dataset.paths[8] = f"{tmp_path}/all/labels.{suffix}"
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute("create table labels (name)")

    def load(path):
        if not connections:
            connections.append(sqlite3.connect(database))
            connections[0].execute("begin exclusive")
        if path == dataset.paths[-1]:
            other = subprocess.run([sys.executable, "-c", script, database], capture_output=True)
            return b"locked" in other.stderr
        return path == database or pixels(path).size > 0

    dataset.load = load
    [batch] = list(loader := potluck.DataLoader(dataset, 16, num_workers=1))
    assert batch.all()
    assert loader.stats().read_ahead >= 6


def test_a_pipe_and_a_database_in_the_list_are_not_opened(tmp_path, always):
    dataset = Listed(write_files(tmp_path))
    os.remove(pipe := dataset.paths[20])
    os.mkfifo(pipe)
    database = dataset.paths[30] = dataset.paths[30].replace("jpg", "db")
    Path(database).write_bytes(b"rows")
    dataset.load = lambda path: pixels(dataset.paths[0] if path in (pipe, database) else path)
    script = f"import fcntl; fcntl.lockf(open({database!r}, 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with open(database, "r+") as locked, subprocess.Popen(["sh", "-c", f": > {pipe}"]) as writer:
        try:
            fcntl.lockf(locked, fcntl.LOCK_EX)
            list(loader := potluck.DataLoader(dataset, COUNT))
            assert loader.stats().read_ahead == COUNT - 4
            wait_until(lambda: open_under(tmp_path) == [database], "every read is closed")
            assert writer.poll() is None  # It still waits for a reader.
            assert (
                b"BlockingIOError"
                in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr
            )
        finally:
            writer.kill()


def test_only_the_tasks_that_were_given_are_read(tmp_path, mount, always):
    slow = mount(write_files(tmp_path))
    batches = iter(potluck.DataLoader(Listed(slow.folder), 4, num_workers=1, prefetch_factor=2))
    next(batches)
    wait_until(lambda: len(slow.opened()) >= 12, "three batches have been read")
    del batches
    assert sorted(slow.opened()) == [f"all/{number:03}.jpg" for number in range(12)]


def test_the_next_task_is_read_during_this_one(tmp_path, always):
    dataset = Listed(write_files(tmp_path), count=12)

    def load(path):
        if path == dataset.paths[2]:
            time.sleep(
                0.3
            )  # For the listener to take the task. If it is later still, it has five more tries.
        if path == dataset.paths[7]:
            wait_until(lambda: dataset.paths[11] in open_under(tmp_path), "the next batch is being read")
        return pixels(path)

    dataset.load = load
    assert len(list(potluck.DataLoader(dataset, 8, num_workers=1))) == 2


@pytest.mark.parametrize(("budget", "most"), [("1G", MOST_OPEN), ("1MB", 24)])
def test_it_keeps_to_its_descriptors_and_leaves_none(tmp_path, always, monkeypatch, budget, most):
    monkeypatch.setenv("POTLUCK_READ_AHEAD", budget)
    root = write_files(tmp_path, 200, ["bmp"])  # Of 58 kB.

    def load(path):
        if path.endswith("199.bmp"):
            raise KeyError(path)
        return len(set(open_under(root))), pixels(path).size

    order = [[*range(150)], [*range(150, 160), 199, *range(160, 199)]]
    batches = iter(potluck.DataLoader(Listed(root, load, "bmp", 200), batch_sampler=order))
    counts = next(batches)[0]
    assert 1 < counts.max() <= MOST_OPEN
    assert counts[MOST_OPEN + 2 :].max() <= most  # Once it knows the files' size.
    with pytest.raises(KeyError):
        next(batches)
    wait_until(lambda: not open_under(root), "every read is closed")


def test_a_forked_child_keeps_none_of_the_finished_reads(tmp_path, always):
    def load(path):
        if path != dataset.paths[2]:
            return pixels(path).size
        wait_until(lambda: dataset.paths[-1] in open_under(tmp_path), "all have been opened")
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(len(open_under(tmp_path)) if pixels(path).any() else COUNT)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    dataset = Listed(write_files(tmp_path), load)
    [batch] = list(loader := potluck.DataLoader(dataset, COUNT, num_workers=1))
    assert 0 <= batch[2] <= 2 * FEWEST  # A reader may be in the middle of its `open`.
    assert loader.stats().read_ahead == COUNT - 3


def test_a_sample_whose_read_is_stuck_opens_the_file_itself(tmp_path, mount, always, monkeypatch):
    monkeypatch.setattr(timeouts, "stuck_read_s", 0.2)
    slow = mount(write_files(tmp_path))

    def build(cls):
        if cls is potluck.DataLoader:
            slow.hold("all/020.jpg")
        return loading(Listed(slow.folder), shuffle=False, num_workers=0)(cls)

    assert 0 < assert_same(build, epochs=1).stats().read_ahead < COUNT - 2


def _train(dataset):
    for _ in range(2):
        assert len(list(potluck.DataLoader(dataset, 8, num_workers=1))) == COUNT // 8


def test_a_stuck_wrong_guess_holds_up_neither_epoch_nor_exit(tmp_path, mount, always, monkeypatch):
    monkeypatch.setattr(timeouts, "worker_reap_s", 0.1)
    slow = mount(write_files(tmp_path))
    held = slow.hold("all/040.jpg")
    dataset = Listed(slow.folder, lambda path: pixels(path.replace("040", "041")))
    trainer = multiprocessing.get_context("fork").Process(target=_train, args=(dataset,))
    trainer.start()
    try:
        wait_until(lambda: trainer.exitcode is not None, "the trainer has ended", 20)
        assert (trainer.exitcode, held.read_text()) == (0, "")  # The open began, and still waits.
    finally:
        held.unlink()
        trainer.join()
