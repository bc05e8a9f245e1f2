"""What real jobs say about their sharing: `explain`, `potluck status` and the advice to share the order."""

import re

import pytest
from torch.utils.data import Subset, SubsetRandomSampler, WeightedRandomSampler
from torchvision import transforms

from potluck.client import control
from tests.support.commands import in_process
from tests.support.neighbours import (
    FILES,
    augmentation,
    loader_of,
    numbered_folder,
    side_by_side,
    small_server,
    total,
)
from tests.support.pools import MB
from tests.support.processes import wait_until


def row(text, name):
    [line] = [line for line in text.splitlines() if line.lstrip("│├└─ ").startswith(name + " ")]
    return line


def advice(caplog):
    return [text for text in caplog.messages if 'share="order"' in text]


def test_explain_lists_each_step_with_its_cost_and_what_became_of_it(root, server):
    def mine(image):
        return image

    loaders = [loader_of(numbered_folder(root, augmentation(mine)), seed) for seed in range(2)]
    assert "No step that Potluck can see has run yet" in loaders[1].explain()
    side_by_side(loaders)
    text, stats = loaders[1].explain(), loaders[1].stats()
    assert text.startswith(f"share='order'\n{stats.reordered} samples have been reordered.")
    assert re.search(rf"\d µs +\d+% +3\d.* kB +shared, reused {stats.reused} times", row(text, "decode"))
    assert "fused; not shared (no other job makes the same draws" in row(text, "RandomResizedCrop")
    assert "left alone (it has no kernel); not shared (" in row(text, "mine")
    assert "copying it costs more than it saves" in row(text, "ToTensor")
    assert repr(text) == text


def test_explain_says_why_the_order_was_kept_and_shows_names_as_plain_text(root, server):
    name = "Odd\x1b[2J\nname"
    step = type(name, (), {"__call__": lambda _, image: image})()
    sampler = type(name, (WeightedRandomSampler,), {})([1] * 20, 20)
    loader = loader_of(numbered_folder(root, augmentation(step)), 0, sampler=sampler)
    side_by_side([loader])
    text = loader.explain()
    assert r"The order is the sampler's, because Odd\x1b[2J\nname is not a plain shuffle." in text
    assert row(text, r"Odd\x1b[2J\nname")
    assert "\x1b" not in text


def test_status_shows_where_real_jobs_part_and_the_time_saved(root, home, server, capsys):
    chains = [transforms.Compose([transforms.CenterCrop(24), transforms.ToTensor()]), augmentation()]
    loaders = [loader_of(numbered_folder(root, chain), seed) for seed, chain in enumerate(chains)]
    side_by_side(loaders)
    wait_until(lambda: control.status(home).reused == total(loaders, "reused"), "the server has every count")
    assert control.status(home).saved_s > 0
    assert in_process("status") == 0
    shown = capsys.readouterr().out
    assert re.match(r"decode +1,2 .* shared", row(shown, "decode"))
    assert re.match(r"├─ CenterCrop +1 ", row(shown, "CenterCrop"))
    assert re.match(r"└─ RandomResizedCrop +2 ", row(shown, "RandomResizedCrop"))


def test_exact_jobs_that_decode_the_same_files_again_are_told_once_with_the_figure(root, server, caplog):
    loaders = [loader_of(numbered_folder(root), seed, share="exact") for seed in range(3)]
    for _ in range(2):
        side_by_side(loaders)
    [text] = advice(caplog)
    figure = float(re.search(r"[23] jobs read this dataset .* each file (\d\.\d) times", text)[1])
    assert 1.5 <= figure <= 3
    assert total(loaders, "decoded") > 1.5 * 2 * FILES


@pytest.mark.parametrize("case", ["everything fits", "one order", "separate halves"])
def test_exact_jobs_with_little_to_gain_are_told_nothing(root, home, monkeypatch, caplog, case):
    small_server(home, monkeypatch, *[64 * MB] * (case == "everything fits"))
    folder = numbered_folder(root)
    parts = [Subset(folder, range(n, FILES, 2)) if case == "separate halves" else folder for n in range(2)]
    loaders = [loader_of(part, n * (case != "one order"), share="exact") for n, part in enumerate(parts)]
    for _ in range(2):
        side_by_side(loaders)
    assert total(loaders, "reused")
    assert advice(caplog) == []


def test_exact_jobs_whose_samplers_take_separate_halves_are_told_nothing(root, server, caplog):
    samplers = [SubsetRandomSampler(range(n, FILES, 2)) for n in range(2)]
    loaders = [loader_of(numbered_folder(root), n, share="exact", sampler=s) for n, s in enumerate(samplers)]
    for _ in range(2):
        side_by_side(loaders)
    assert advice(caplog) == []
