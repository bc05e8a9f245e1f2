"""Nodes as a real server plans them, in real workers."""

import pytest
import torch
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import potluck
from potluck.machine.timeouts import timeouts
from tests.support.files import write_image_folder
from tests.support.parity import assert_same

FILES = 24  # 9 MB when decoded.


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("photos"), FILES, 400, 300)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not pass for a paused server."""
    monkeypatch.setattr(timeouts, "job_reply_s", 30)
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)


def validation(t, side=32):
    return t.Compose([t.Resize(side), t.CenterCrop(28), t.PILToTensor()])


def each_epoch(photos, make_chain, workers, epochs, change=lambda steps, epoch: None):
    """How many files Potluck decoded in each epoch, and how many nodes it took."""
    totals = [(0, 0)]

    def between(loader, epoch):
        change(loader.dataset.transform.transforms, epoch)
        if isinstance(loader, potluck.DataLoader):
            totals.append((loader.stats().decoded, loader.stats().steps_reused))

    def build(loader_class):
        return loader_class(ImageFolder(photos, make_chain()), 6, num_workers=workers)

    assert_same(build, epochs=epochs, between=between)
    return [tuple(counts) for counts in torch.tensor(totals).diff(dim=0).tolist()]


@pytest.mark.parametrize(("t", "workers"), [(v1, 2), (v2, 0)], ids=["v1", "v2"])
def test_a_validation_loader_keeps_the_small_result_and_not_the_decode(photos, t, workers):
    _, second, third = each_epoch(photos, lambda: validation(t), workers, 3)
    before_the_plan = max(workers, 1)  # A worker's first sample tells the server of the chain.
    assert second[0] == 0
    assert second[1] >= FILES - before_the_plan
    assert third == (0, FILES)
    [(decoded, _)] = each_epoch(photos, lambda: t.Compose([t.RandomCrop(9), t.PILToTensor()]), 0, 1)
    assert decoded >= FILES - before_the_plan


def test_a_validation_loader_needs_no_room_for_its_decodes(photos, monkeypatch):
    monkeypatch.setenv("POTLUCK_MEMORY", "3MB")
    assert each_epoch(photos, lambda: validation(v1), 2, 3)[-1] == (0, FILES)


def test_a_size_that_changes_between_epochs_and_between_jobs(photos):
    def grow_once(steps, epoch):
        steps[0].size = 32 if epoch < 1 else 33

    nodes = [taken for _, taken in each_epoch(photos, lambda: validation(v1), 2, 4, grow_once)]
    assert (nodes[0], nodes[2]) == (0, 0)
    assert min(nodes[1], nodes[3]) >= FILES - 2
    assert each_epoch(photos, lambda: validation(v1, 34), 2, 1)[0][1] == 0
