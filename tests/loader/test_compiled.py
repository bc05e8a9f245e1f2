"""`torch.compile` works as with torch's loader: Dynamo sees the user's code and the libraries', not ours."""

import pytest
import torch
from PIL import Image
from torchvision import datasets, io
from torchvision.transforms import v2

import potluck
from tests.support.parity import assert_same, describe
from tests.support.processes import in_a_fork

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """Dynamo would start CUDA, which these forks of the test process can't."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def recipe():
    return v2.Compose([v2.RandomCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def opened(path):
    return recipe()(Image.open(path).convert("RGB"))


def traced_files():
    codes = [code for reference in torch._dynamo.convert_frame.input_codes.seen if (code := reference())]
    return {code.co_filename for code in codes if torch._dynamo.eval_frame._debug_get_cache_entry_list(code)}


def compiled_epochs(image_folder, workers, persistent):
    def step(total, images):
        return total + images.sum()

    def epochs(loader):
        total = torch.zeros(())
        for _ in range(2):
            for images, _ in loader:
                total = step(total, images)
        return total

    dataset = datasets.ImageFolder(image_folder, recipe())
    options = {"batch_size": 8, "shuffle": True, "num_workers": workers, "persistent_workers": persistent}
    torch.manual_seed(0)
    expected = epochs(torch.utils.data.DataLoader(dataset, **options))
    torch.manual_seed(0)
    actual = torch.compile(epochs, backend="eager")(loader := potluck.DataLoader(dataset, **options))
    assert describe(actual) == describe(expected)
    return loader.stats().fused, traced_files()


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (1, True)])
def test_a_compiled_training_loop_gets_the_batches_and_the_kernels(image_folder, workers, persistent):
    fused, files = in_a_fork(compiled_epochs, image_folder, workers, persistent)
    assert (fused, __file__ in files) == (48, True)
    assert [file for file in files if file.startswith(potluck.__path__[0])] == []


def with_a_compiled_transform(image_folder, workers, kind):
    graphs = torch.zeros(()).share_memory_()

    def backend(graph, inputs):
        graphs.add_(1)
        return graph.forward

    tensors = v2.Compose([v2.CenterCrop(32), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [2])])
    loader, transform = {
        "whole graph": (io.decode_image, torch.compile(tensors, backend=backend, fullgraph=True)),
        "Pillow": (datasets.folder.pil_loader, torch.compile(recipe(), backend=backend)),
        "opening": (str, torch.compile(opened, backend=backend)),
    }[kind]
    dataset = datasets.ImageFolder(image_folder, transform, loader=loader)
    list(potluck.DataLoader(datasets.ImageFolder(image_folder, recipe())))  # The patches are in now.
    assert_same(lambda cls: cls(dataset, 8, num_workers=workers), epochs=1)
    return int(graphs)


@pytest.mark.parametrize(("workers", "kind"), [(0, "whole graph"), (1, "Pillow"), (0, "opening")])
def test_a_compiled_transform_is_compiled_and_gives_torchs_batches(monkeypatch, image_folder, workers, kind):
    monkeypatch.setenv("POTLUCK_SHARE", "exact")
    assert in_a_fork(with_a_compiled_transform, image_folder, workers, kind) > 0
