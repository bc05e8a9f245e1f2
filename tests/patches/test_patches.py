"""The patches do nothing outside a fetch, and yield to other people's."""

import inspect
import pickle

import pytest
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import potluck
from potluck.patches import pillow_callers, registry
from potluck.pipeline.images import LazyImages
from potluck.transforms import kernels
from tests.support.image_datasets import rgb, same_on_files
from tests.support.processes import run_script


@pytest.mark.usefixtures("only_decodes_pooled")
def test_nothing_of_potluck_runs_between_two_batches(image_folder, monkeypatch):
    chains = [t.Compose([t.Resize((20, 20)), t.PILToTensor()]) for t in (v1, v2)]
    loader = potluck.DataLoader(ImageFolder(image_folder, chains[0]), batch_size=4)
    batches = iter(loader)
    first, _ = next(batches)
    assert loader.stats().fused == 4

    monkeypatch.delattr(LazyImages, "load")
    monkeypatch.delattr(kernels, "render")
    for chain in chains:
        image = rgb(loader.dataset.samples[0][0])
        assert type(vars(image)["_im"]) is type(Image.new("L", (1, 1)).im)
        assert pickle.loads(pickle.dumps(chain))(image).equal(first[0])
    assert (loader.stats().decoded, loader.stats().fused) == (4, 4)
    assert list(inspect.signature(Image.Image.convert).parameters)[:3] == ["self", "mode", "matrix"]


def test_every_listed_function_of_pillow_works_with_lazy_storage():
    registry.install()
    assert [
        f for f, _ in pillow_callers._CALLS if id(inspect.unwrap(f).__code__) not in pillow_callers.CALLERS
    ] == []


def test_a_patch_made_after_the_first_fetch_holds(image_folder, monkeypatch):
    paths = sorted(image_folder.glob("class0/*"))
    same_on_files(paths, rgb, epochs=1)
    copy = Image.Image.copy
    monkeypatch.setattr(Image.Image, "copy", lambda image: copy(image).rotate(9))
    assert same_on_files(paths, rgb).reused == 2 * len(paths)


@pytest.mark.slow
def test_forked_workers_inherit_the_slow_patches_and_may_patch_over_them(image_folder):
    script = """
        import sys
        import cv2
        from PIL import ImageFile
        from torchvision import transforms as v1
        from torchvision.datasets import ImageFolder
        from potluck.patches import registry
        from tests.support.parity import assert_same

        def invert_on_load(_):
            load = ImageFile.ImageFile.load

            def inverting(image):
                is_first, access = bool(image.tile), load(image)
                if is_first:
                    image.im = image.im.chop_invert()
                return access

            ImageFile.ImageFile.load = inverting

        dataset = ImageFolder(sys.argv[1], v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor()]))
        for start in (None, invert_on_load):
            options = {"num_workers": 1, "multiprocessing_context": "fork", "worker_init_fn": start}
            assert_same(lambda cls: cls(dataset, batch_size=8, **options))
        print([name in registry.waiting for name in ("PIL.ImageFile", "cv2", "torchvision.transforms")])
    """
    assert run_script(script, image_folder)[0].strip() == "[False, False, True]"


@pytest.mark.slow
def test_a_patch_made_before_the_first_fetch_holds_until_it_is_undone(image_folder):
    script = """
        import sys
        from unittest import mock
        from PIL import Image
        from torchvision import transforms as v1
        from torchvision.datasets import ImageFolder
        from tests.support.parity import assert_same

        def run():
            chain = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor()])
            stats = assert_same(lambda cls: cls(ImageFolder(sys.argv[1], chain), batch_size=8)).stats()
            print(stats.reused, stats.fused)

        copy, call = Image.Image.copy, v1.Compose.__call__
        with (
            mock.patch.object(Image.Image, "copy", lambda image: copy(image).rotate(9)),
            mock.patch.object(v1.Compose, "__call__", lambda chain, image: -call(chain, image)),
        ):
            run()
        run()
    """
    output, _ = run_script(script, image_folder)
    assert output.splitlines() == ["24 48", "48 48"]  # The first run is recorded too, and fills the pool.
