"""Remote workers and what crosses the network, with no Ray in between."""

import copy
import os
import pickle
import random
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, Subset
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2

import potluck
from potluck.cli import run
from potluck.cluster import bundle, serialise
from potluck.cluster.messages import RemoteSamples, pack_attachment
from potluck.cluster.receiving import CheckingReceiver
from potluck.cluster.remote_worker import RemoteWorker
from potluck.cluster.sample_maker import SampleMaker
from potluck.context.counters import Counters
from potluck.loader.epoch.numbering import SampleNumbering
from potluck.loader.epoch.seeding import Seeder
from potluck.loader.fetch.fetcher import WHOLE, FetchOptions
from potluck.loader.workers.messages import QueuedTask, Task
from potluck.transforms import kernels
from tests.support.commands import in_process
from tests.support.parity import describe
from tests.support.processes import in_a_fork, run_script

pytest.importorskip("cloudpickle")

NORMAL = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CHAINS = {
    "v1": [transforms.RandomResizedCrop(64), transforms.ToTensor(), transforms.Normalize(*NORMAL)],
    "v2": [v2.RandomResizedCrop(64), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*NORMAL)],
    "grey": [transforms.Grayscale(), transforms.Resize((96, 128)), transforms.ToTensor()],
}


def task_of(indices):
    return pickle.dumps((indices, Seeder((1,), 0).seeds(indices), None))


def delivered(indices, packed, label="n"):
    attachment = b"".join(pack_attachment([RemoteSamples("n", label, memoryview(packed))]))
    return QueuedTask(Task(0, task_of(indices)), 0, None, memoryview(attachment))


def bundle_of(dataset, **changes):
    recipe = FetchOptions(False, True, None, False, (1, 0))
    config = SimpleNamespace(
        dataset=dataset, init_fn=None, fetch_options=recipe, base_seed=0, worker_count=2, ticket=None
    )
    return pickle.dumps(
        pickle.loads(bundle.packed(config, SampleNumbering(dataset), None))._replace(**changes)
    )


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("chain", CHAINS)
def test_images_cross_as_bytes_and_arrive_as_the_same_floats(image_folder, monkeypatch, chain, has_kernels):
    dataset = datasets.ImageFolder(image_folder, transforms.Compose(CHAINS[chain]))
    samples = SampleMaker(dataset, True).make(task_of(list(range(12))), range(8), Counters())
    packed = serialise.packed(samples)
    assert packed.nbytes < 8 * 64 * 64 * 3 * 1.1
    if not has_kernels:
        monkeypatch.setattr(kernels, "can_resize", lambda *_: False)
    assert describe(pickle.loads(packed)) == describe(samples)
    for value in (0.123, float("nan")):
        samples[0][0][0, 5, 5] = value
        assert serialise.comparable_bytes(
            pickle.loads(serialise.packed(samples))
        ) == serialise.comparable_bytes(samples)


def test_other_values_cross_whole_and_a_view_leaves_its_storage_behind():
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(9, 9))
    sample = {
        "row": torch.rand(9999, 6)[7, ::2],
        "boxes": boxes,
        "more": (np.arange(3.0), "é", torch.tensor(2)),
    }
    packed = serialise.packed(sample)
    assert packed.nbytes < 2000
    arrived = pickle.loads(packed)
    assert serialise.comparable_bytes(arrived) == serialise.comparable_bytes(sample)
    assert (type(arrived["boxes"]), vars(arrived["boxes"])) == (type(boxes), vars(boxes))
    assert torch.equal(arrived["row"], sample["row"])
    assert arrived["row"].stride() == (2,)


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, ::-1], lambda a: a[1:3, 1:4], lambda a: a[None], lambda a: a.transpose(2, 0, 1), np.copy],
)
def test_an_array_keeps_its_strides(view):
    array = view(np.arange(60.0).reshape(4, 5, 3))
    arrived = pickle.loads(serialise.packed(array))
    assert describe(arrived) == describe(array)
    assert serialise.comparable_bytes(arrived) == serialise.comparable_bytes(array)


def test_a_marker_that_collate_fn_knows_by_identity_does_not_cross():
    with pytest.raises(pickle.PicklingError, match="identity"):
        serialise.packed([object()])


class Drawing:
    offset = 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 13:
            raise KeyError("unlucky")
        return index + self.offset, random.random(), np.random.random(), torch.rand(2)


class Together(Drawing):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def made_remotely(dataset, indices, positions):
    def work():
        worker = RemoteWorker()
        assert worker.load(bundle_of(dataset), 0) is None
        packed, count, _, problem = worker.make(task_of(indices), positions, len(indices), 0, 0)
        return bytes(packed), count, problem

    return in_a_fork(work)


def test_any_part_of_a_batch_equals_that_part_of_the_whole_and_a_bad_sample_is_left_out():
    indices = [5, 13, 5, 9]
    packed, count, problem = made_remotely(Drawing(), indices, [1, 2, 3])
    assert (count, problem) == (2, "a sample raised there (KeyError: 'unlucky')")
    admitted, receipt = CheckingReceiver(Drawing(), True).receive(delivered(indices, packed), Counters())
    whole = SampleMaker(Drawing(), True).make(task_of([5, 0, 5, 9]), [WHOLE], Counters())[WHOLE]
    assert describe(sorted(admitted.items())) == describe([(2, whole[2]), (3, whole[3])])
    assert receipt == (2, set())


def test_a_worker_that_has_missed_a_bundle_makes_nothing_from_the_one_before():
    def work():
        (worker := RemoteWorker()).load(bundle_of(Drawing()), 4)
        with pytest.raises(RuntimeError, match="has not loaded"):
            worker.make(task_of([1]), [0], 1, epoch=1, serial=5)

    in_a_fork(work)


def test_a_batch_that_is_loaded_at_once_is_made_whole():
    dataset, indices = Subset(Together(), range(50, 100)), [3, 1, 2]
    packed, count, _ = made_remotely(dataset, indices, [WHOLE])
    admitted, _ = CheckingReceiver(dataset, True).receive(delivered(indices, packed), Counters())
    assert (count, [sample[0] for sample in admitted[WHOLE]]) == (3, [53, 51, 52])


def test_nothing_is_taken_from_a_node_whose_samples_differ():
    (theirs := Drawing()).offset = 1
    task = delivered([1, 2], made_remotely(theirs, [1, 2], [0, 1])[0], "far (10.0.0.9)")
    receiver, counters = CheckingReceiver(Drawing(), True), Counters()
    assert [receiver.receive(task, counters) for _ in range(3)] == [({}, (0, {"n"}))] * 3
    assert "node far (10.0.0.9) is not used any more, because its samples differ" in counters.warnings.pop()


class Patchy(Drawing):
    def __getitem__(self, index):
        return index + self.offset * (index % 2)


def test_a_node_that_has_differed_once_is_not_trusted_for_being_right_the_next_time():
    (theirs := Patchy()).offset = 1
    receiver, counters = CheckingReceiver(Patchy(), True), Counters()
    for indices in ([1, 2], [2, 3]):
        task = delivered(indices, made_remotely(theirs, indices, [0, 1])[0])
        assert receiver.receive(task, counters) == ({}, (0, {"n"}))


class OwnGenerator(Drawing):
    def __getitem__(self, index):
        return os.urandom(8)


def test_a_dataset_that_does_not_repeat_itself_is_still_helped():
    task = delivered([1, 2], made_remotely(OwnGenerator(), [1, 2], [1])[0])
    assert list(CheckingReceiver(OwnGenerator(), True).receive(task, Counters())[0]) == [1]


class Opening(Drawing):
    def __getitem__(self, index):
        return os.stat(f"/nowhere/{index}")


class Importing(Drawing):
    def __getitem__(self, index):
        return __import__("their_decoder")


def test_a_node_says_what_it_lacks(image_folder):
    def probed(dataset, **changes):
        return in_a_fork(RemoteWorker().probe, bundle_of(dataset, **changes), task_of([13]))

    folder = datasets.ImageFolder(image_folder)
    path = folder.samples[0][0]
    assert probed(folder) == probed(Drawing()) == (None, None)
    assert (
        f"has PIL {sys.modules['PIL'].__version__} and the trainer 9.1"
        in probed(folder, versions={"PIL": "9.1"})[0]
    )
    assert probed(folder, files={path: 1})[0].startswith(f"its copy of {path!r} has")
    assert probed(Opening())[1] == "/nowhere/13"
    assert "No module named 'their_decoder'" in str(probed(Importing())[0])
    assert "No module named 'their_code'" in probed(folder, code=b"ctheir_code\nPhotos\n.")[0]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_a_node_that_hangs_in_its_check_is_left_out_alone():
    source = """
        import asyncio
        from unittest import mock
        from potluck.cluster.relay import actors

        actors.timeouts.node_probe_s = 0.01
        actors._prober, actors._on = mock.Mock(), str
        actors._prober.options().remote = lambda *_: asyncio.sleep(5, (None, None))
        print(asyncio.run(actors.probe("node", None, b"")))
    """
    assert "has not made the first batch" in run_script(source, RAY_ENABLE_AUTO_CONNECT="0")[0]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(3), {"num_workers": 2, "cluster": "auto"}, 'cluster= needs num_workers="auto", but it is 2'),
        (Stream(), {"num_workers": "auto", "cluster": "auto"}, "can't divide an IterableDataset"),
        *[(range(3), {"num_workers": "auto", "cluster": bad}, "HOST:PORT") for bad in ("local", "", True)],
    ],
)
def test_what_cannot_work_is_refused(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        potluck.DataLoader(dataset, **options)


def test_a_dataset_that_cannot_be_pickled_is_refused_before_anything_starts(monkeypatch):
    monkeypatch.setattr("potluck.cluster.connection.RelayHandle", None)
    (dataset := Drawing()).rows = (row for row in range(3))
    loader = potluck.DataLoader(dataset, num_workers="auto", cluster="auto")
    assert copy.copy(loader).cluster == "auto"
    with pytest.raises(RuntimeError, match=r"can't be pickled on .*cannot pickle 'generator'"):
        iter(loader)


def test_a_job_without_a_cluster_imports_none_of_its_code():
    source = """
        import sys
        import potluck

        list(potluck.DataLoader(range(3), num_workers="auto", share="none"))
        print([name for name in sys.modules if name.startswith("potluck.cluster")])
    """
    assert run_script(source)[0].strip() == "[]"


def test_without_ray_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("potluck.cluster.relay_handle.find_spec", lambda _: None)
    with pytest.raises(RuntimeError, match=r"needs ray.*\[ray\]"):
        iter(potluck.DataLoader(range(3), num_workers="auto", cluster="auto"))


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        (["--cluster"], "auto"),
        (["--cluster", "--tune"], "auto"),
        (["--share", "all", "--cluster", "auto", "--tune"], "auto"),
        (["--cluster", "head.lab:6379"], "head.lab:6379"),
        (["--cluster=[::1]:6379"], "[::1]:6379"),
        ([], None),
    ],
)
def test_the_launchers_option_stands_with_or_without_an_address(monkeypatch, typed, address):
    seen = []
    monkeypatch.setattr(run.signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "execve", lambda _, command, variables: seen.append((command, variables)))
    in_process("run", *typed, __file__, "--cluster", "x")
    [(command, variables)] = seen
    assert command[-3:] == [__file__, "--cluster", "x"]
    assert variables.get("POTLUCK_RUN_CLUSTER") == address


def test_under_the_launcher_a_loader_with_a_number_says_why_it_runs_alone(monkeypatch, caplog):
    monkeypatch.setenv("POTLUCK_RUN_CLUSTER", "auto")
    assert len(list(potluck.DataLoader(range(3)))) == 3
    assert '--cluster needs num_workers="auto", which --tune sets' in caplog.text
