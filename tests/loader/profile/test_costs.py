"""Whose time a sample's is. Each cost is planted far above the rest, so that no load can change the order."""

import inspect
import os
import random
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset
from torchvision import datasets, models, transforms
from torchvision.transforms import v2

from potluck import DataLoader
from potluck.loader.fetch import stacks
from potluck.report.model import parts_of
from potluck.report.verdict import judge
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/thread-self/syscall"), reason="no stacks to sample")


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(1000))


class Mapped(Dataset):
    def __init__(self, function, length=24):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Slow:
    def __init__(self, every=1):
        self.calls, self.every = 0, every

    def __call__(self, value):
        self.calls += 1
        compute(0.005 * self.every * (self.calls % self.every == 0))
        return value


def measured(loader):
    """Return the profile once it rests on enough stacks."""
    metrics = loader._runtime.metrics
    for _ in range(2):
        list(loader)
    while not any(cost.where for cost in metrics.profile().costs):
        list(loader)
    return metrics.profile()


def top(profile):
    return max(parts_of(profile), key=lambda part: part.seconds)


def advice(profile):
    return " ".join(remedy.action for remedy in judge(profile).remedies)


def row(loader, name):
    return next(line for line in loader.explain().splitlines() if line.startswith(name + " "))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_step_that_is_costly_only_at_times_has_its_mean(image_folder, workers):
    chain = transforms.Compose([transforms.RandomResizedCrop(16), Slow(every=4), transforms.ToTensor()])
    loader = DataLoader(datasets.ImageFolder(image_folder, chain), 4, num_workers=workers, share="none")
    profile = measured(loader)
    assert top(profile).name == "Slow"
    assert top(profile).cpu_s >= 0.002
    line = inspect.getsourcelines(Slow.__call__)[1] + 2
    assert f"{__file__}:{line} (__call__)" in row(loader, "Slow")


def test_the_rows_add_up_to_what_a_clock_measures_with_several_views_and_collation(image_folder):
    view = transforms.Compose([transforms.RandomResizedCrop(16), Slow(), transforms.ToTensor()])

    def collate(samples):
        compute(0.005 * len(samples))
        return len(samples)

    dataset = datasets.ImageFolder(image_folder, lambda image: [view(image) for _ in range(4)])
    loader = DataLoader(dataset, 4, collate_fn=collate, share="none")
    list(loader)
    began, samples = time.perf_counter(), 0
    while samples < 72:
        samples += sum(loader)
    each_s, profile = (time.perf_counter() - began) / samples, loader._runtime.metrics.profile()
    parts = {part.name: part.seconds for part in parts_of(profile)}
    assert sum(parts.values()) + profile.stretch.queued_s == pytest.approx(each_s, rel=0.1)
    assert parts["Slow"] > max(0.01, parts["compute"])


def test_a_stream_of_whole_batches_counts_each_run_of_a_step():
    image = Image.effect_noise((64, 64), 50).convert("RGB")
    chain = transforms.Compose([transforms.RandomResizedCrop(32, (0.9, 1)), Slow(), transforms.ToTensor()])

    class Batches(IterableDataset):
        def __iter__(self):
            for _ in range(6):
                yield torch.stack([chain(image) for _ in range(8)])

    profile = measured(DataLoader(Batches(), None, num_workers=1, share="none"))
    assert top(profile).name == "Slow"
    assert top(profile).cpu_s > 8 * 0.002


def test_a_librarys_function_is_named_with_the_users_line_that_calls_it():
    matrix = np.random.default_rng(0).random((300_000,))

    def load(index):
        return np.median(matrix)

    part = top(profile := measured(DataLoader(Mapped(load), 4, share="none")))
    assert part.name == "median"
    assert re.match(
        rf"{re.escape(__file__)}:{load.__code__.co_firstlineno + 1} \(load\) > numpy/", part.where
    )
    assert judge(profile).headline == "The code in median is the limit."


def test_a_step_of_another_librarys_compose_is_named():
    import albumentations

    chain = albumentations.Compose([albumentations.HorizontalFlip(), albumentations.MedianBlur((9, 9), p=1)])
    pixels = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
    loader = DataLoader(Mapped(lambda _: chain(image=pixels)["image"]), 4, num_workers=1, share="none")
    assert top(measured(loader)).name == "MedianBlur"


def doze(index):
    time.sleep(0.01)
    return index


def contend(index):
    return threading.Event().wait(0.01)


@pytest.mark.parametrize(("function", "wait"), [(doze, "sleep"), (contend, "lock")])
def test_a_sleep_or_a_lock_is_not_storage(function, wait):
    profile = measured(DataLoader(Mapped(function), 4, num_workers=1, share="none"))
    assert (top(profile).name, top(profile).role, top(profile).wait) == (function.__name__, "library", wait)
    assert top(profile).blocked_s > 0.005
    assert "disk" not in advice(profile)
    assert not any(remedy.is_known for remedy in judge(profile).remedies if remedy.kind == "workers")


@pytest.mark.parametrize("position", [0, 40])
def test_one_sleep_in_each_pass_of_a_stream_is_named_and_no_workers_are_advised(position):
    class Shuffled(IterableDataset):
        def __iter__(self):
            yield from range(position)
            time.sleep(0.5)
            yield from range(position, 40)

    profile = measured(DataLoader(Shuffled(), 8, num_workers=2, share="none"))
    assert "__iter__" in judge(profile).name
    assert "sleeping" in judge(profile).evidence
    assert not re.search("num_workers|prefetch|in_order", advice(profile))


class OwnGenerator:
    def __init__(self):
        self.state = np.random.RandomState(0)

    def __call__(self, value):
        return value + self.state.uniform()


@pytest.mark.parametrize(
    ("steps", "share", "is_advised"),
    [
        ([Slow(), OwnGenerator()], "none", True),
        ([OwnGenerator(), Slow()], "none", False),
        ([lambda value: value + random.random(), Slow()], "none", False),
        ([lambda value: value + np.random.default_rng().uniform(), Slow()], "none", False),
        ([torch.nn.Dropout(), Slow()], "none", False),
        ([torch.nn.Dropout(), Slow()], "all", False),
    ],
)
def test_sharing_is_advised_only_before_all_that_is_random(steps, share, is_advised):
    chain = transforms.Compose(steps)
    dataset = Mapped(lambda index: chain(torch.ones(1)))
    dataset.transform = chain
    profile = measured(DataLoader(dataset, 4, shuffle=share == "all", share=share))
    assert top(profile).name == "Slow"
    assert ("potluck.shared" in advice(profile)) == is_advised


def test_steps_outside_a_compose_are_listed(image_folder):
    preset = models.ResNet50_Weights.IMAGENET1K_V2.transforms()
    list(loader := DataLoader(datasets.ImageFolder(image_folder, preset), 12, share="none"))
    assert "fused" in row(loader, "Resize")


def test_sizes_are_the_real_ones_and_a_container_names_its_steps(image_folder):
    jitter = transforms.RandomApply([transforms.ColorJitter(0.4)])
    chain = transforms.Compose([transforms.RandomResizedCrop(224), jitter, transforms.PILToTensor()])
    list(loader := DataLoader(datasets.ImageFolder(image_folder, chain), 12))
    assert " 151 kB " in row(loader, "PILToTensor")
    assert "fused" in row(loader, "RandomApply(ColorJitter)")
    assert "potluck.shared" not in loader.explain()


@pytest.mark.parametrize(("shape", "reason"), [((4, 3, 32, 32), "axis of time"), ((3, 32, 32), "only bytes")])
def test_a_tensor_that_has_no_kernel_is_given_the_real_reason(shape, reason):
    chain = v2.Compose([v2.RandomResizedCrop(16)])
    list(loader := DataLoader(Mapped(lambda _: chain(torch.zeros(shape))), 4, share="none"))
    assert reason in row(loader, "RandomResizedCrop")


def test_a_clip_that_reaches_the_kernels_is_not_called_left_alone():
    clip = torch.randint(255, (8, 256, 340, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    chain = v2.Compose([v2.Resize((112, 112))])
    list(loader := DataLoader(Mapped(lambda _: chain(clip), 4), 2, num_workers=1, share="none"))
    assert "fused" in row(loader, "Resize")
    assert not loader.stats().left_alone


def test_without_the_sampler_the_rows_still_add_up(image_folder, monkeypatch):
    monkeypatch.setattr(stacks, "_is_built", False)
    chain = transforms.Compose([transforms.Resize((16, 16)), Slow(), transforms.ToTensor()])
    list(loader := DataLoader(datasets.ImageFolder(image_folder, chain), 2, share="none"))
    profile = loader._runtime.metrics.profile()
    assert top(profile).name == "Slow"
    total_s = profile.stretch.cpu_s + profile.stretch.blocked_s
    assert sum(cost.seconds for cost in profile.costs) == pytest.approx(total_s)


def test_sampling_takes_no_hook_or_signal_and_no_thread_meets_a_fork():
    def state(_=None):
        handlers = [signal.getsignal(number) for number in (signal.SIGPROF, signal.SIGALRM)]
        return repr([sys.getprofile(), sys.gettrace(), handlers, signal.getitimer(signal.ITIMER_PROF)])

    def threads():
        return set(os.listdir("/proc/self/task"))

    before, threads_before = state(), threads()
    loader = DataLoader(Mapped(state, 2), None, share="none")
    assert set(loader) == {before}
    assert threads() - threads_before
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    wait_until(lambda: not threads() - threads_before, "the sampler's thread has ended")
