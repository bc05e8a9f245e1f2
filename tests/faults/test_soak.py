"""The soak must be able to fail."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import potluck
from benchmarks.soak import driver as soak
from benchmarks.soak import report as soak_report
from benchmarks.soak.truth import Course, Truth
from potluck.machine.fault_points import hooks

EXACT, SEEDED = Course("crop", "exact", 0, seed=1), Course("train", "order", 0, seed=2)


@pytest.fixture(scope="module")
def truth(folders):
    return Truth(folders[0], 24, [EXACT])


def wrong_in(truth, course, batches):
    checker = truth.checker(course, 0, None)
    return [text for batch in batches for text in checker.wrong_in(*batch)] + checker.missing()


@pytest.mark.parametrize("course", [EXACT, SEEDED], ids=["exact", "seeded"])
def test_the_checker_finds_each_kind_of_wrong_sample(truth, course):
    batches = list(course.loader(potluck.DataLoader, truth.paths, share=course.share))
    assert wrong_in(truth, course, batches) == []
    pixels, labels = batches[-1]
    assert wrong_in(truth, course, batches[:-1]) == [
        f"sample {n} is missing" for n in sorted(labels.tolist())
    ]
    assert wrong_in(truth, course, [*batches, batches[-1]]) == [f"sample {n} is one too many" for n in labels]
    assert bool(wrong_in(truth, course, batches[::-1])) == course.is_torchs
    pixels.view(torch.int32)[3, 2, 1, 0] ^= 1
    assert wrong_in(truth, course, batches) == [f"sample {labels[3]} has wrong pixels"]


def soak_with_a_bad_pool(photos, folder):
    """Only what comes out of the pool is wrong. It runs until it has noticed."""
    hooks["value written"] = lambda fd, at, size: (
        size > 9999 and os.pwrite(fd, bytes(size // 3), at + size // 3)
    )
    soak.RESIDENTS, soak.MOST_JOBS, soak.POOL = [SEEDED], 1, 2
    soak.Soak._progress = property(lambda self: float(bool(self.record.wrong or self.record.checked > 2000)))
    soak.Soak._strike = soak.Soak._weigh = lambda self: iter(())
    torch.set_num_threads(1)
    run = soak.Soak(Truth(photos, 24, []), folder, 0, 1, 0.05)
    run.run()
    return run.record


def test_a_wrong_value_planted_in_the_pool_fails_the_soak(folders, tmp_path, capsys):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        record = process.submit(soak_with_a_bad_pool, folders[0], tmp_path).result()
    assert 0 < len(record.wrong) <= record.reused
    assert (record.failures, record.leftovers) == ([], [])
    assert not soak_report.show(record, 0)
    assert f"Wrong samples: {len(record.wrong)}, target 0: MISSED" in capsys.readouterr().out
