"""In a plain `ImageFolder`, a JPEG that the pool knows is not even parsed."""

import multiprocessing
import os
import pickle
import random
import threading
import warnings
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image, ImageFile, JpegImagePlugin
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder, folder
from torchvision.transforms import v2

import potluck
from potluck.context.fetch import current
from potluck.decode.postponed import PostponedDecode
from potluck.decode.record import DecodeRecord
from potluck.pipeline.folder_group import FolderGroup
from potluck.transforms import kernels
from potluck.transforms.shortcuts.table import V1, V2
from tests.support.files import picture, real_data
from tests.support.image_datasets import Files, encode, padded, rgb, write_files, write_odd_images
from tests.support.parity import assert_same
from tests.support.random_steps import random_chain
from tests.support.stores import HarshStore, fetching, no_node

JPEG = encode(picture(0), "JPEG", icc_profile=b"profile", comment="a comment")
CHAIN = v1.Compose([v1.Resize((20, 24)), v1.RandomCrop(16), v1.ToTensor()])


def first_node(steps):
    return steps[:1]


either_plan = pytest.mark.parametrize("choose", [no_node, first_node])


@pytest.fixture
def folder_of(tmp_path, settle):
    def write(contents, chain=CHAIN):
        (root := tmp_path / "folder" / "class").mkdir(parents=True)
        settle(write_files(root, {name: padded(content) for name, content in contents.items()}))
        return ImageFolder(root.parent, chain)

    return write


@pytest.fixture
def noted(same_through, parsed):
    def run(dataset, choose=no_node):
        same_through(store := HarshStore(choose, withhold_decodes=True), dataset, epochs=2)
        parsed.clear()
        assert (same_through(store, dataset).reused, parsed) == (len(dataset), [])
        return store

    return run


@pytest.mark.filterwarnings("ignore:Palette images")
@either_plan
@pytest.mark.parametrize("source", ["generated", "real"])
def test_odd_images(same_through, folder_of, parsed, tmp_path, source, choose):
    if source == "real":
        paths = [path for path in real_data("odd-images").glob("*/*") if path.name != "LICENSE"]
        plain = {"rgb_pytorch.jpg"}
    else:
        paths, plain = write_odd_images(tmp_path), {"colour.jpg", "progressive.jpg", "pixel.jpg"}
    dataset = folder_of({path.name: path.read_bytes() for path in paths})
    same_through(store := HarshStore(choose, withhold_decodes=True), dataset, 16)
    parsed.clear()
    assert same_through(store, dataset, 16, seed=1).reused == len(paths)
    assert plain.isdisjoint(parsed)
    assert {path.name for path in paths if path.suffix != ".jpg" or "cmyk" in path.name} <= set(parsed)


@pytest.mark.filterwarnings("ignore:Palette images")
@either_plan
@pytest.mark.parametrize("source", ["generated", "real"])
def test_odd_and_damaged_images_that_the_pool_does_not_know(
    same_through, folder_of, tmp_path, source, choose
):
    paths = real_data("odd-images").glob("*/*") if source == "real" else write_odd_images(tmp_path)
    contents = {path.name: path.read_bytes() for path in paths if path.name != "LICENSE"}
    damaged = {"0-good.jpg": JPEG, "cut.jpg": JPEG[:30], "scrambled.jpg": JPEG[:-400] + JPEG[:-401:-1]}
    dataset, store = folder_of(contents | damaged), HarshStore(choose, withhold_decodes=True)
    assert same_through(store, dataset, errors=True).decoded > 2


@either_plan
def test_a_file_is_decoded_again_when_only_its_note_is_left(same_through, folder_of, noted, choose):
    store = noted(dataset := folder_of({"a.jpg": JPEG}), choose)
    store.drop_values_over(500)
    assert same_through(store, dataset, epochs=2).decoded == 1


@either_plan
def test_without_kernels(same_through, folder_of, monkeypatch, choose):
    monkeypatch.setattr(kernels, "_pass_order", lambda resample: None)
    assert kernels.unavailable()
    stats = same_through(HarshStore(choose), folder_of({"a.jpg": JPEG}), epochs=3)
    assert (stats.reused, stats.fused) == (2, 0)


def test_another_loader_function_runs(same_through, folder_of, noted):
    store = noted(dataset := folder_of({"a.jpg": JPEG}, v1.Compose([v1.Resize(9), v2.ToImage()])))
    dataset.loader = torchvision.io.decode_image
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert same_through(store, dataset).reused == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_the_samples_of_a_real_job_go_unparsed(tmp_path, settle, monkeypatch, workers):
    def spy(path, mode):
        with count.get_lock():
            count.value += bool(current.fetch)
        return open(path, mode)

    count = multiprocessing.Value("i")
    monkeypatch.setattr(folder, "open", spy, raising=False)
    (tmp_path / "class").mkdir()
    settle(
        write_files(tmp_path / "class", {f"{n}.jpg": padded(encode(picture(n), "JPEG")) for n in range(4)})
    )
    dataset = ImageFolder(tmp_path, v1.Compose([v1.RandomResizedCrop(48), v1.ToTensor()]))
    dataset.samples *= 20
    stats = assert_same(lambda cls: cls(dataset, 8, shuffle=True, num_workers=workers)).stats()
    assert (stats.fused, stats.decoded + stats.reused) == (160, 160)
    assert count.value == 0


@either_plan
def test_a_truncated_file_is_known_only_to_lenient_jobs(same_through, folder_of, noted, monkeypatch, choose):
    dataset = folder_of({"half.jpg": encode(picture(0, 300, 200), "JPEG", quality=99)[:20_000]})
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    store = noted(dataset, choose)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    assert same_through(store, dataset, errors=True).reused == 0


@either_plan
def test_the_limit_on_pixels_holds(same_through, folder_of, noted, parsed, monkeypatch, choose):
    store = noted(dataset := folder_of({"a.jpg": JPEG}), choose)
    for limit in (None, 120 * 90):
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
        assert (same_through(store, dataset).reused, parsed) == (1, [])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 120 * 90 - 1)
    with pytest.warns(Image.DecompressionBombWarning) as caught:
        same_through(store, dataset)
    assert len(caught) == 2  # One for each loader.
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    assert same_through(store, dataset, errors=True).reused == 0


def test_a_header_that_warns_does_so_each_time(same_through, folder_of):
    dataset = folder_of({"a.jpg": encode(picture(0), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0")})
    store = HarshStore()
    with pytest.warns(UserWarning, match="EXIF") as caught:
        assert same_through(store, dataset, epochs=3).reused == 2
    assert len(caught) == 2 * 3


@pytest.mark.parametrize("seer", ["step", "collate_fn"])
def test_user_code_sees_the_whole_info(same_through, folder_of, noted, parsed, seer):
    store = noted(dataset := folder_of({"a.jpg": JPEG}))
    dataset.transform = v1.Compose([v1.Resize(9), *([lambda image: repr(image.info)] * (seer == "step"))])
    stats = same_through(store, dataset, collate_fn=list if seer == "collate_fn" else None)
    assert (stats.reused, parsed) == (1, [])


@pytest.mark.parametrize("step", [v1.Resize(9), v1.Grayscale(3)], ids=repr)
def test_a_node_of_an_unparsed_file_gives_others_their_own_info(same_through, folder_of, noted, step):
    dataset = folder_of({"a.jpg": JPEG}, v1.Compose([step, v1.ToTensor()]))
    store, chain = noted(dataset, first_node), v1.Compose([step])
    own = Files([dataset.samples[0][0]], lambda path: chain(rgb(path)))
    assert same_through(store, own).steps_reused == 1


@pytest.mark.parametrize("owner", [Image, JpegImagePlugin.JpegImageFile], ids=["Image.open", "_open"])
def test_a_patched_opener_runs(same_through, folder_of, noted, monkeypatch, owner):
    store, calls = noted(dataset := folder_of({"a.jpg": JPEG}), first_node), []
    name = "open" if owner is Image else "_open"
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda argument: calls.append(bool(current.fetch)) or original(argument))
    same_through(store, dataset)
    assert calls == [False, True]


def test_a_loader_function_that_was_imported_before_the_first_fetch_still_pickles(same_through, folder_of):
    dataset = folder_of({"a.jpg": JPEG})
    dataset.loader = folder.pil_loader
    same_through(HarshStore(), dataset)
    assert same_through(HarshStore(), pickle.loads(pickle.dumps(dataset))).decoded == 1


@pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Scale and ratio")
@pytest.mark.parametrize("modules", [[V1], [V2]], ids=["v1", "v2"])
def test_random_chains_from_the_decode_or_any_node(same_through, folder_of, parsed, modules):
    dataset, cases, unparsed = folder_of({"a.jpg": encode(picture(0, 50, 40), "JPEG")}), 60, 0
    dataset.samples *= 2
    for seed in range(cases):
        r = random.Random(f"{modules} {seed}")
        dataset.transform, place = random_chain(modules, r), r.randrange(5)
        store = HarshStore(lambda steps, place=place: steps[place : place + 1])
        same_through(store, dataset, errors=None, seed=seed)
        parsed.clear()
        same_through(store, dataset, errors=None, seed=seed)
        unparsed += len(parsed) < len(dataset)
    assert unparsed > cases / 2


@pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Scale and ratio")
@pytest.mark.parametrize("modules", [[V1], [V2]], ids=["v1", "v2"])
def test_what_the_folder_source_publishes_is_right_for_any_reader(same_through, folder_of, parsed, modules):
    dataset, cases, taken = folder_of({"a.jpg": encode(picture(0, 50, 40), "JPEG", comment="note")}), 60, 0
    for seed in range(cases):
        r = random.Random(f"publishing {modules} {seed}")
        dataset.transform, place = random_chain(modules, r), r.randrange(3)
        store = HarshStore(lambda steps, place=place: steps[place : place + 1], withhold_decodes=seed % 2)
        same_through(store, dataset, errors=None, seed=seed)
        store.values.clear()
        parsed.clear()
        same_through(store, dataset, errors=None, seed=seed)
        start = type(dataset.transform)(dataset.transform.transforms[: place + 1])
        other = Files([dataset.samples[0][0]], lambda path, start=start: start(rgb(path)))
        taken += same_through(store, other, errors=None, seed=seed).steps_reused and not parsed
    assert taken > cases / 6


def test_a_format_that_is_offered_the_file_before_jpeg_gets_it(same_through, folder_of, noted, monkeypatch):
    store = noted(dataset := folder_of({"a.jpg": JPEG}))
    monkeypatch.setitem(Image.OPEN, "OWN", (lambda file, name: picture(7), None))
    monkeypatch.setattr(Image, "ID", ["OWN", *Image.ID])
    assert same_through(store, dataset).reused == 0


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("source", ["generated", "real"])
def test_torchvisions_loader_in_any_dataset(same_through, settle, parsed, tmp_path, source):
    paths = real_data("odd-images").glob("*/*") if source == "real" else write_odd_images(tmp_path)
    (root := tmp_path / "copies").mkdir()
    contents = {path.name: padded(path.read_bytes()) for path in paths if path.name != "LICENSE"}
    contents |= {"a.jpg": padded(JPEG), "long.jpg": encode(picture(0), "JPEG", icc_profile=bytes(9000))}
    dataset, store = Files(settle(write_files(root, contents)), folder.default_loader), HarshStore()
    same_through(store, dataset, 8, epochs=2)
    store.drop_values_over(5000)
    same_through(store, dataset, 8)
    assert "a.jpg" not in parsed


def test_the_loaders_image_does_not_need_its_file_to_stay(same_through, settle, tmp_path):
    def load(path):
        image = folder.pil_loader(path)
        path.write_bytes(b"")
        return image.tobytes()

    [path], store = settle(write_files(tmp_path, {"a.jpg": padded(JPEG)})), HarshStore()
    expected = rgb(path).tobytes()
    same_through(store, Files([path], folder.pil_loader))
    store.drop_values_over(5000)
    with fetching(store):
        assert load(path) == expected


@pytest.mark.timeout(30)
def test_the_loader_opens_a_named_pipe_only_once(same_through, tmp_path, monkeypatch):
    """Opening a pipe lets its writer go ahead, and closing it again loses what has been written."""

    def load(path):
        (writer := threading.Thread(target=path.write_bytes, args=(JPEG,))).start()
        try:
            return folder.pil_loader(path)
        finally:
            writer.join()

    os.mkfifo(pipe := tmp_path / "a.jpg")
    opened, real_open = [], os.open
    monkeypatch.setattr(
        os, "open", lambda path, *more, **named: opened.append(path) or real_open(path, *more, **named)
    )
    same_through(HarshStore(), Files([pipe], load))
    assert pipe not in opened


@pytest.fixture
def mixed(folder_of):
    """A folder of several groups: photos, with files between them that only the library's code can load."""
    contents = {f"{n:02}.jpg": encode(picture(n, 50 + n, 40), "JPEG") for n in range(40)}
    contents |= {"07-grey.jpg": encode(picture(1).convert("L"), "JPEG"), "21.png": encode(picture(2), "PNG")}
    return folder_of(
        contents, v1.Compose([v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor()])
    )


@pytest.fixture
def put_off(monkeypatch):
    """How many samples had their kernels put off, at each time that those ran."""
    monkeypatch.setenv("POTLUCK_READ_AHEAD", "0")  # A batch that is probed for waits has no groups.
    counts, write = [], FolderGroup.write
    monkeypatch.setattr(FolderGroup, "write", lambda self: counts.append(len(self.writes)) or write(self))
    return counts


@pytest.mark.parametrize("pooled", ["decodes", "notes", "some"])
@pytest.mark.parametrize("order", ["in order", "with repeats", "a subset"])
def test_samples_are_made_in_groups(same_through, mixed, put_off, pooled, order):
    same_through(store := HarshStore(), mixed, 42)
    for key, value in list(store.values.items()):
        if len(value) > 4000 and (pooled == "notes" or (pooled == "some" and key[0] % 2)):
            del store.values[key]
    if order == "with repeats":
        mixed.samples = random.Random(0).choices(mixed.samples, k=42)
    put_off.clear()
    stats = same_through(store, Subset(mixed, range(41, -1, -1)) if order == "a subset" else mixed, 42)
    assert (stats.decoded + stats.reused, store.pins) == (42, 0)
    assert (stats.decoded == 0) == (pooled == "decodes")
    assert sum(put_off) > 10
    assert max(put_off) > 1


@pytest.mark.parametrize("fault", ["missing", "damaged", "a folder", "replaced"])
@pytest.mark.parametrize("place", [0, 20, 41])
def test_a_bad_file_in_a_group_fails_after_the_same_draws(same_through, mixed, put_off, fault, place):
    same_through(store := HarshStore(), mixed, 42)
    (path := Path(mixed.samples[place][0])).unlink()
    if fault == "a folder":
        path.mkdir()
    elif fault != "missing":
        path.write_bytes(padded(JPEG if fault == "replaced" else JPEG[:30]))
    descriptors = len(os.listdir("/proc/self/fd"))
    same_through(store, mixed, 21, errors=fault != "replaced", epochs=2)
    assert (store.pins, len(os.listdir("/proc/self/fd"))) == (0, descriptors)
    assert any(put_off)


def test_a_skipped_sample_leaves_the_rest_of_its_group_whole(mixed, put_off):
    def batches(share):
        torch.manual_seed(0)
        loader = potluck.DataLoader(mixed, 42, on_error="skip", share=share)
        return [images for _ in range(3) for images, _ in loader]

    Path(mixed.samples[30][0]).write_bytes(JPEG[:30])
    assert all(map(torch.equal, batches("exact"), batches("none")))
    assert max(put_off) > 1


@pytest.fixture
def untimed(monkeypatch):
    """No sample is followed through its steps, so every kernel may be put off."""
    monkeypatch.setattr(DecodeRecord, "is_tracked", False)


def test_a_concatenation_may_have_a_list_of_samples(same_through, mixed, put_off):
    """Scripts add one, to weigh the classes."""
    both = ConcatDataset([mixed, mixed])
    both.samples = mixed.samples * 2
    assert same_through(HarshStore(), both, 42).fused > 40


def test_a_kernel_that_fails_once_leaves_no_sample_unwritten(
    same_through, mixed, put_off, untimed, monkeypatch
):
    same_through(HarshStore(), mixed, 42)
    render, write, failures = kernels.render, FolderGroup.write, []

    def fail(*_):
        failures.append(monkeypatch.setattr(kernels, "render", render))
        raise MemoryError

    def write_badly(self):
        if not failures and len(self.writes) == 7:  # Before the grey file, which is then skipped.
            monkeypatch.setattr(kernels, "render", fail)
        write(self)

    monkeypatch.setattr(FolderGroup, "write", write_badly)
    torch.manual_seed(1)
    [(ours, _)] = potluck.DataLoader(mixed, 42, on_error="skip")
    torch.manual_seed(1)
    [(theirs, _)] = torch.utils.data.DataLoader(mixed, 42)
    assert failures
    assert ours[:7].equal(theirs[:7])


@pytest.mark.parametrize("stage", ["open", "kernel"])
def test_a_death_in_a_group_names_its_sample(same_through, mixed, put_off, untimed, monkeypatch, stage):
    same_through(store := HarshStore(), mixed, 42)
    store.drop_values_over(4000)
    os_open, part, path = os.open, PostponedDecode.part, mixed.samples[27][0]

    def die_if(condition):
        if condition and os.getpid() != trainer:
            os._exit(3)

    trainer, content = os.getpid(), Path(path).read_bytes()
    if stage == "open":
        monkeypatch.setattr(os, "open", lambda it, *a, **k: die_if(it == path) or os_open(it, *a, **k))
    else:
        monkeypatch.setattr(
            PostponedDecode, "part", lambda it, *a: die_if(it._read() == content) or part(it, *a)
        )
    with pytest.raises(RuntimeError, match="loading index 27"):
        list(potluck.DataLoader(mixed, 42, num_workers=1))
