"""Real loaders in unrelated processes, sharing one server. Every job's batches are compared with torch's."""

import functools

import pytest
import torch
from PIL import Image

import potluck
from potluck.client import control
from potluck.machine.timeouts import timeouts
from tests.support import jobs
from tests.support.files import real_data, write_image_folder
from tests.support.pools import pool_memory_in_use, start_server
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def three_jobs():
    with jobs.Jobs(3) as started:
        yield started


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("generated"), 600)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("large"), 200, 320, 240)


@pytest.fixture(params=["generated", "photos"])
def source(request):
    """A folder, and how many of its files are read."""
    return (
        (real_data("photos"), 100)
        if request.param == "photos"
        else (request.getfixturevalue("generated"), 200)
    )


@functools.cache
def under_torch(folder, count, seed):
    loader = jobs.make_loader(torch.utils.data.DataLoader, folder, count, seed)
    return jobs.digest(loader)


def decoded_bytes(folder, count):
    total = 0
    for path, _ in jobs.make_dataset(folder, count).samples:
        with Image.open(path) as image:
            total += image.width * image.height * len(image.getbands())
    return total


def run_and_compare(three_jobs, folder, count, seeds, **how):
    results = three_jobs.run(folder, count, seeds, **how)
    assert [result["digest"] for result in results] == [under_torch(folder, count, seed) for seed in seeds]
    assert all(result["decoded"] + result["reused"] == count for result in results)
    return sum(result["decoded"] for result in results)


def test_three_jobs_decode_each_file_about_once_and_later_ones_decode_nothing(home, three_jobs, source):
    folder, count = source
    start_server(home)
    decoded = run_and_compare(three_jobs, folder, count, [0, 1, 2])
    assert count <= decoded <= 1.2 * count
    assert run_and_compare(three_jobs, folder, count, [2, 0, 1]) == 0
    wait_until(lambda: control.status(home).reused == 6 * count - decoded, "the server has every count")
    assert control.status(home).decoded == decoded


def test_three_jobs_get_their_batches_from_a_pool_that_is_too_small(home, three_jobs, source, monkeypatch):
    folder, count = source
    memory = decoded_bytes(folder, count) // 4
    monkeypatch.setenv("POTLUCK_MEMORY", f"{memory}B")
    server = start_server(home, memory)
    decoded = sum(run_and_compare(three_jobs, folder, count, [0, 1, 2]) for _ in range(2))
    assert 2 * count < decoded < 6 * count
    assert memory / 2 < pool_memory_in_use(server.pid) <= memory


def test_three_jobs_with_one_seed_follow_each_other_through_a_small_pool(
    home, three_jobs, generated, monkeypatch
):
    memory = decoded_bytes(generated, 600) // 5
    monkeypatch.setenv("POTLUCK_MEMORY", f"{memory}B")
    start_server(home, memory)
    assert run_and_compare(three_jobs, generated, 600, [5, 5, 5], in_step=True) <= 1.2 * 600


@pytest.mark.parametrize(
    ("data", "count", "fraction", "workers"),
    [
        ("generated", 600, 0.5, 2),
        ("generated", 600, 0.4, 0),
        ("large", 200, 0.1, 2),
        ("photos", 400, 0.25, 2),
    ],
)
def test_a_lone_job_keeps_its_share_of_the_data(home, request, monkeypatch, data, count, fraction, workers):
    folder = real_data(data) if data == "photos" else request.getfixturevalue(data)
    memory = int(decoded_bytes(folder, count) * fraction)
    monkeypatch.setenv("POTLUCK_MEMORY", f"{memory}B")
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)
    start_server(home, memory)
    torch.manual_seed(0)
    loader = potluck.DataLoader(jobs.make_dataset(folder, count), 20, shuffle=True, num_workers=workers)
    reused = []
    for _ in range(3):
        assert sum(len(labels) for _, labels in loader) == count
        reused.append(loader.stats().reused - sum(reused))
    assert reused[0] == 0
    assert min(reused[1:]) >= 0.7 * fraction * count
