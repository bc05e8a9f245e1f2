"""Chains that resume from a node in the pool."""

import random

import pytest
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from potluck.protocol.chains import Plan
from tests.support.files import picture
from tests.support.image_datasets import Files, encode, outcome, rgb, through, write_files, write_odd_images
from tests.support.stores import HarshStore, every_node, last_node, no_node

FILES = 6  # In `few_photos`.
both_versions = pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])


def training(t):
    moves = [t.Resize(40), t.RandomCrop(30), t.ColorJitter(0.4, 0.4), t.RandomRotation(9), t.Grayscale(3)]
    return t.Compose([*moves, v1.ToTensor(), t.RandomErasing(inplace=True), t.Normalize([0.4], [0.2], True)])


@both_versions
@pytest.mark.parametrize("place", range(7))
def test_a_chain_resumes_after_any_step(same_through, warmed, few_photos, t, place):
    dataset = ImageFolder(few_photos, training(t))
    store = warmed(dataset, lambda steps: steps[place : place + 1], batch_size=3)
    assert same_through(store, dataset, 3, seed=1).steps_reused == (0 if place else FILES)


@both_versions
def test_a_chain_resumes_from_one_node_and_publishes_later_ones(same_through, warmed, few_photos, t):
    dataset = ImageFolder(few_photos, training(t))
    nodes = []
    store = warmed(dataset, lambda steps: nodes.extend(step.node for step in steps) or steps)
    first = same_through(store, dataset, seed=1)
    assert (first.steps_reused, first.left_alone) == (FILES, {})
    store.choose, store.plan = no_node, Plan(frozenset([nodes[4]]), frozenset([nodes[4]]))
    assert same_through(store, dataset, seed=1).steps_reused == FILES


def test_branches_share_their_common_steps(same_through, warmed, few_photos):
    store = warmed(ImageFolder(few_photos, training(v1)), lambda steps: steps[:1])
    validation = v1.Compose([v1.Resize(40), v1.CenterCrop(30), v1.ToTensor()])
    assert same_through(store, ImageFolder(few_photos, validation)).steps_reused == FILES


def test_two_views_of_one_image_keep_their_own_draws(same_through, warmed, few_paths):
    chain = training(v2)

    def two_views(path):
        image = rgb(path)
        return chain(image), chain(image), image

    dataset = Files(few_paths, two_views)
    assert same_through(warmed(dataset), dataset).steps_reused == 2 * FILES


def test_a_result_that_the_dataset_edits_or_keeps_is_its_own(warmed, few_paths):
    small, kept = v1.Compose([v1.Resize(20)]), []

    def use(path):
        edited = small(image := rgb(path))
        edited.paste("red", (0, 0, 9, 9))
        kept.append(small(image))
        return edited

    warmed(Files(few_paths, use))
    assert kept == [small(rgb(path)) for path in few_paths] * (len(kept) // FILES)


@pytest.mark.parametrize(
    "edit",
    [
        lambda image: image.paste("red", (0, 0, 30, 30)),
        lambda image: image.putalpha(9),
        lambda image: image.thumbnail((30, 30)),
        lambda image: image.draft("RGB", (30, 22)),
        lambda image: image.draft("L", None),
    ],
    ids=["paste", "putalpha", "thumbnail", "smaller draft", "grey draft"],
)
def test_an_edited_image_does_not_get_its_files_node(same_through, warmed, few_paths, edit):
    chain = v1.Compose([v1.Resize(20)])

    def edited(path):
        edit(image := Image.open(path))
        return chain(image)

    store = warmed(Files(few_paths, lambda path: chain(Image.open(path))))
    assert same_through(store, Files(few_paths, edited)).steps_reused == 0


@pytest.mark.parametrize("step", [v1.Resize(20), v1.Grayscale(3), v1.Pad(2), v1.ColorJitter(0.4)], ids=repr)
def test_a_result_has_the_info_of_its_own_input(same_through, warmed, few_paths, step):
    chain, note = v1.Compose([step]), {"note": "first"}

    def annotated(path):
        (image := rgb(path)).info.update(note)
        return chain(image)

    store = warmed(dataset := Files(few_paths, annotated))
    note["note"] = "second"
    assert same_through(store, dataset).steps_reused == FILES


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("opener", [rgb, Image.open], ids=["converted", "as opened"])
def test_odd_images_through_every_node(same_through, tmp_path, opener):
    chain = v1.Compose([v1.Resize(20), v1.Grayscale(), v1.RandomVerticalFlip(), v1.Pad(1)])
    dataset = Files(write_odd_images(tmp_path), lambda path: outcome(lambda: chain(opener(path))))
    store = HarshStore(every_node, withhold_decodes=True)
    assert [same_through(store, dataset, 25).steps_reused for _ in range(2)][-1] >= 10


@pytest.mark.parametrize(
    "step",
    [
        v1.Lambda(lambda image: image.rotate(random.randrange(90))),
        v1.RandomChoice([v1.Pad(1), v1.Pad(2)]),
        v1.RandomOrder([v1.Pad(1), v1.Resize(9)]),
        v1.RandomApply([v1.RandomChoice([v1.Pad(1), v1.Pad(2)])], p=1),
        v2.RandomChoice([lambda image: image.rotate(random.randrange(90))]),
        type("Pad", (v1.Pad,), {"forward": lambda self, image: image.rotate(random.randrange(90))})(1),
    ],
    ids=["lambda", "choice", "order", "nested choice", "nested lambda", "subclass"],
)
def test_a_step_that_may_depend_on_anything_is_keyed_by_its_calls(same_through, warmed, few_paths, step):
    dataset = through(v1.Compose([v1.Resize(20), step, v1.Grayscale()]), few_paths)
    store = warmed(dataset, every_node)
    assert [same_through(store, dataset, seed=seed).steps_reused for seed in range(3)] == [FILES] * 3


def test_a_bad_file_raises_between_the_same_two_draws(same_through, few_paths, tmp_path):
    chain = v1.Compose([v1.RandomCrop(30), v1.RandomRotation(9), v1.RandomVerticalFlip()])
    bad = write_files(tmp_path, {"half.jpg": encode(picture(0), "JPEG")[:1500]})
    dataset, store = through(chain, few_paths + bad), HarshStore(every_node, withhold_decodes=True)
    assert [same_through(store, dataset, errors=True).steps_reused for _ in range(3)][-1] == FILES


def test_a_step_that_raises_leaves_no_claim_and_no_value(same_through, few_paths):
    dataset = through(v1.Compose([v1.Pad(1), v1.RandomCrop((47, 66))]), few_paths[::-1])
    store = HarshStore(every_node, withhold_decodes=True)
    assert [same_through(store, dataset, errors=True).steps_reused for _ in range(3)][-1] == FILES


def test_a_full_pool_leaves_no_claim(same_through, few_paths):
    dataset, store = through(v1.Compose([v1.Resize(20)]), few_paths), HarshStore(last_node)
    store.full = True
    assert same_through(store, dataset, epochs=2).decoded == 2 * FILES


@both_versions
@pytest.mark.parametrize(
    "first",
    [
        lambda t, size: [],
        lambda t, size: [t.RandomHorizontalFlip(0)],
        lambda t, size: [t.Resize(size)],
        lambda t, size: [t.Resize(min(size))],
        lambda t, size: [t.Resize([min(size)], max_size=1000)],
        lambda t, size: [t.RandomCrop(size)],
        lambda t, size: [t.CenterCrop(size)],
        lambda t, size: [t.ColorJitter()],
    ],
    ids=["none", "no flip", "same size", "same side", "same side in a list", "crop", "centre", "no jitter"],
)
def test_a_step_may_still_draft_an_image_that_no_step_has_read(same_through, warmed, few_paths, t, first):
    def shrink(image):
        image.thumbnail((12, 12))
        return image

    def use(path):
        image = Image.open(path)
        return t.Compose([*first(t, image.size[::-1]), shrink])(image)

    stats = same_through(warmed(through(v1.Compose([v1.Resize(20)]), few_paths)), Files(few_paths, use))
    assert stats.decoded + stats.reused == FILES


@pytest.mark.parametrize(
    "call",
    [ImageOps.equalize, lambda image: image.point(lambda v: 2 * v - 99), lambda im: im.getextrema() and im],
    ids=["equalize", "levels out of range", "extrema"],
)
def test_calls_that_keep_the_key(warmed, few_paths, call):
    assert warmed(Files(few_paths, lambda path: call(rgb(path)).resize((9, 9)).tobytes())).values
