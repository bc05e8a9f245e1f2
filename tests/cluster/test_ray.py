"""A real cluster of two nodes. The tests are scenes of one story, since each new job imports torch there."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks import machines
from tests.support.files import write_image_folder
from tests.support.processes import python_path, wait_until

pytestmark = pytest.mark.timeout(400)


class Story:
    def __init__(self, head, node, trainer):
        self.head, self.node, self._trainer = head, node, trainer
        self._played = set()

    def play(self, scene, *arguments, after=()):
        for earlier in after:
            if earlier[0] not in self._played:
                self.play(*earlier)
        self._played.add(scene)
        self._say([scene, *arguments])
        while "request" in (heard := json.loads(self._trainer.stdout.readline())):
            self._say(self._serve(heard["request"]))
        assert heard["failure"] is None, heard["failure"]

    def _say(self, value):
        print(json.dumps(value), file=self._trainer.stdin, flush=True)

    def _serve(self, request):
        if request == "status":
            return self._status()
        if request == "one job is left":
            wait_until(lambda: self._status()["jobs"] == 1, "the first job's actor has gone")
        elif request == "kill the node":
            self.node.close()
        else:
            for process in self.head.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.name() in ("raylet", "gcs_server"):
                        process.kill()
        return None

    def _status(self):
        status = self.node.status()
        return {"decoded": status.decoded, "reused": status.reused, "jobs": len(status.jobs)}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    if reason := machines.unavailable():
        pytest.skip(reason)
    folder = write_image_folder(tmp_path_factory.mktemp("photos"), 96)
    script, pipes = (
        Path(__file__).with_name("trainer.py"),
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with (
        machines.ray_cluster([0, 2], PYTHONPATH=python_path(), POTLUCK_MEMORY="100MB") as (head, node),
        head.start(sys.executable, script, folder, **pipes) as trainer,
    ):
        yield Story(head, node, trainer)
        head.close()


FIRST, SECOND = ["equal_batches"], ["sharing", machines.ADDRESS]


def test_batches_equal_a_local_runs_through_changes_and_bad_samples(story):
    story.play(*FIRST)


def test_a_second_job_gets_its_share_of_the_node_and_reuses_the_firsts_decodes(story):
    story.play(*SECOND, after=[FIRST])


def test_persistent_workers_go_on_after_an_abandoned_epoch(story):
    story.play("abandoned_epoch", after=[FIRST, SECOND])


@pytest.mark.slow
def test_files_that_a_node_lacks_are_named_before_training(story, image_folder, tmp_path):
    folder = shutil.copytree(image_folder, tmp_path / "local")
    story.node.run("mount", "-t", "tmpfs", "none", folder)
    story.play("missing_file", str(folder))


@pytest.mark.slow
def test_ranks_on_two_machines_each_use_their_own_server(story, image_folder):
    hosts = [(story.head, 0, "hub"), (story.node, 1, "eth0")]
    script, store = Path(__file__).with_name("rank.py"), f"tcp://{story.head.ip}:29500"
    ranks = [
        machine.start(sys.executable, script, image_folder, rank, interface, store, stdout=subprocess.PIPE)
        for machine, rank, interface in hosts
    ]
    for rank, (machine, _, _) in zip(ranks, hosts, strict=True):
        stats = json.loads(rank.communicate()[0])
        assert (stats["total"], stats["samples"], stats["remote_samples"]) == (48, 24, 0)
        assert stats["reused"] > 0
        assert machine.status().decoded > 0


def test_a_node_that_is_killed_in_mid_epoch_costs_no_sample(story):
    story.play("node_lost", after=[FIRST, SECOND])


def test_the_local_workers_carry_on_when_the_whole_cluster_is_gone(story):
    story.play("cluster_lost", after=[FIRST, SECOND])
