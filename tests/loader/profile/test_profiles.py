"""What a loader measures of itself. Sleeps give lower bounds, which no load on the machine can break."""

import json
import os
import re
import time

import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from potluck import DataLoader
from potluck.client import control
from potluck.loader.profile import recorder
from potluck.protocol.profile import MOST_MOMENTS, Profile
from potluck.server.state import Profiles
from tests.support.processes import wait_until


def doze(image):
    time.sleep(0.002)
    return image


class Awkward(datasets.ImageFolder):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 5:
            raise OSError("damaged")
        time.sleep(0.05 * (index == 2))
        return sample


def recipe(*first):
    return transforms.Compose([*first, transforms.Resize((16, 16)), transforms.ToTensor()])


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_the_server_has_the_profile_of_an_epoch(home, image_folder, workers):
    loader = DataLoader(
        Awkward(image_folder, recipe(doze)), 12, num_workers=workers, on_error="skip", share="exact"
    )
    assert len(list(loader)) == 2
    profile = wait_until(lambda: [p for p in control.profiles(home) if p.profile.finished], "it came")[
        0
    ].profile
    assert (profile.pid, profile.dataset, profile.length) == (os.getpid(), "Awkward", 24)
    assert (profile.delivered, profile.epoch_batches, profile.is_tuned) == (2, 2, workers == "auto")
    stretch, steps = profile.stretch, {step.name: step for step in profile.steps}
    assert (stretch.samples, stretch.batches, stretch.epochs) == (24, 2, 1)
    assert 0.05 <= stretch.waited_s <= stretch.seconds
    assert stretch.blocked_s >= 0.0015
    assert [(name, step.role) for name, step in steps.items()] == [
        ("decode", "decode"),
        ("doze", "library"),
        ("Resize", "kernel"),
        ("ToTensor", "kernel"),
    ]
    assert sum(cost.seconds for cost in profile.costs) == pytest.approx(stretch.cpu_s + stretch.blocked_s)
    assert profile.slowest[0].seconds >= 0.05
    for slow in profile.slowest:
        assert slow.file == loader.dataset.samples[int(slow.sample[6:])][0]
    assert [(skip.sample, skip.cause) for skip in profile.skips] == [
        (f"index 5, file {loader.dataset.samples[5][0]!r}", "OSError: damaged")
    ]
    del loader
    wait_until(lambda: [one.ended for one in control.profiles(home)] == [True], "it is kept as ended")


def test_later_epochs_are_judged_without_the_first(image_folder):
    loader = DataLoader(datasets.ImageFolder(image_folder, recipe(doze)), 12, share="exact")
    assert loader._runtime.metrics.profile() is None
    for _ in range(3):
        list(loader)
    profile = loader._runtime.metrics.profile()
    stretch = profile.stretch
    assert (stretch.first_epoch, stretch.epochs, stretch.samples, stretch.decoded) == (2, 2, 48, 0)
    assert profile.steps[0].cpu_s == 0
    assert profile.moments[-1].samples == 72


def test_a_step_is_not_blamed_for_the_decode_that_it_sets_off(tmp_path):
    Image.effect_noise((1200, 900), 60).convert("RGB").save(tmp_path / "large.jpg")

    def corner(image):
        return torch.tensor(image.crop((0, 0, 1, 1)).getpixel((0, 0)))

    class Lazy:
        chain = transforms.Compose([corner])

        def __getitem__(self, index):
            return self.chain(Image.open(tmp_path / "large.jpg"))

    loader = DataLoader(Lazy(), 8, sampler=range(8), share="none")
    list(loader)
    decode, step = loader._runtime.metrics.profile().steps
    assert step.cpu_s < decode.cpu_s / 2


def test_a_samplers_own_length_is_not_asked_for():
    class Own:
        def __iter__(self):
            return iter(range(6))

        def __len__(self):
            pytest.fail("torch's loader does not ask")

    loader, lengths = DataLoader(range(6), 2, sampler=Own(), share="none"), []
    for _ in range(2):
        assert sum(1 for _ in loader) == 3
        lengths.append(loader._runtime.metrics.profile().epoch_batches)
    assert lengths == [0, 3]


def test_a_long_run_keeps_few_moments_from_all_of_it():
    loader = DataLoader(range(4), share="none")
    next(iter(loader))
    recorded, now = loader._runtime.metrics._recorder, time.monotonic()
    for second in range(1, 5000):
        recorded.advance(now + second, 10 * second, second / 4, 3)
    profile = recorded.profile([])
    times = [moment.at for moment in profile.moments]
    assert MOST_MOMENTS / 2 <= len(times) <= MOST_MOMENTS + 1
    assert max(map(float.__sub__, times[1:], times)) < 4 * 5000 / MOST_MOMENTS
    assert profile.recent[1].at - profile.recent[0].at == pytest.approx(recorder._RECENT_S, abs=1)
    assert profile.stretch.waited_s / profile.stretch.seconds == pytest.approx(0.25, abs=0.01)


def test_the_server_forgets_only_the_oldest_ended_jobs():
    profiles = Profiles()
    for number in range(1, 101):
        profiles.record(number, Profile(pid=number), now=1)
        if number > 1:
            profiles.end(number)
    running, ended = profiles.after(0, now=4), profiles.after(1, now=4)
    assert (running.number, running.ended, running.age_s, ended.number, ended.ended) == (
        1,
        False,
        3,
        69,
        True,
    )


def test_stats_convert_to_a_flat_dict_of_numbers(image_folder):
    loader = DataLoader(datasets.ImageFolder(image_folder, recipe(lambda image: image, doze)), 12)
    before = dict(loader.stats())
    assert set(before.values()) == {0}
    list(loader)
    flat = loader.stats().as_dict("data/")
    assert flat == json.loads(json.dumps(flat)) == {f"data/{name}": value for name, value in loader.stats()}
    assert all(type(value) in (int, float) and re.fullmatch(r"[\w/]+", name) for name, value in flat.items())
    assert flat.keys() == {f"data/{name}" for name in (*before, "left_alone/lambda", "left_alone/doze")}
    assert (flat["data/samples"], flat["data/left_alone"], flat["data/left_alone/doze"]) == (24, 48, 24)
    assert flat["data/samples_per_s"] == 24 / flat["data/elapsed_s"] <= 500
