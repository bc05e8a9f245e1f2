"""Three unrelated processes, with scripts of different names and with different hash seeds."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import wave

import numpy as np
import pytest

from benchmarks.audio import run_job
from tests.support import shared_functions
from tests.support.files import real_data
from tests.support.processes import python_path


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        processes = []
        for number in range(3):
            script = shutil.copy(shared_functions.__file__, tmp_path_factory.mktemp("job") / f"t{number}.py")
            environment = os.environ | {"PYTHONPATH": python_path(), "PYTHONHASHSEED": str(number + 1)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, script], env=environment, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def exchange(jobs, orders):
    for job, order in zip(jobs, orders, strict=True):
        print(json.dumps(order), file=job.stdin, flush=True)
    return [json.loads(job.stdout.readline()) for job in jobs]


@pytest.mark.slow
def test_keys_are_the_same_in_every_process(jobs):
    first, second, third = exchange(jobs, [None] * 3)
    assert first == second == third == shared_functions.several_keys()
    assert len(set(first)) == len(first)


def write_noise(folder):
    for number in range(60):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(np.random.default_rng(number).integers(-9999, 9999, 2000 + number, np.int16))
    return folder


@pytest.mark.parametrize("find_folder", [write_noise, lambda _: real_data("spoken-digits")])
@pytest.mark.slow
def test_three_jobs_compute_each_file_about_once(jobs, find_folder, tmp_path):
    folder = str(find_folder(tmp_path))
    environment = {name: os.environ[name] for name in ("POTLUCK_HOME", "POTLUCK_MEMORY")}
    exchange(jobs, [{"folder": folder, "seed": n, "epochs": 1, "environment": environment} for n in range(3)])
    results = exchange(jobs, ["go"] * 3)
    files = results[0]["files"]
    assert files <= sum(job["computed"] for job in results) <= 1.1 * files
    assert [job["computed"] + job["rechecked"] + job["reused"] for job in results] == [files] * 3
    assert results[2]["digest"] == run_job(folder, seed=2, epochs=1)["digest"]
