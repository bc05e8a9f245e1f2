"""In a plain `ImageFolder`, a JPEG that the pool knows is not even parsed."""

import pickle

import pytest
from PIL import Image, ImageFile, JpegImagePlugin
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder, folder

from potluck.seams.fetch import current
from tests.support.files import picture, real_data
from tests.support.image_datasets import Files, encode, padded, rgb, write_files, write_odd_images
from tests.support.stores import HarshStore, last_node, no_node

JPEG = encode(picture(0), "JPEG", icc_profile=b"profile", comment="a comment")
CHAIN = v1.Compose([v1.Resize((20, 24)), v1.RandomCrop(16), v1.ToTensor()])


def first_node(steps):
    return steps[:1]


either_plan = pytest.mark.parametrize("choose", [no_node, first_node])


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files that torchvision's own loader has opened for Potluck."""
    names = []

    def spy(path, mode):
        if current.fetch:
            names.append(path.rpartition("/")[2])
        return open(path, mode)

    monkeypatch.setattr(folder, "open", spy, raising=False)
    return names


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
        same_through(store := HarshStore(choose, withhold_decodes=True), dataset, epochs=3)
        assert len(parsed) == len(dataset)
        parsed.clear()
        return store

    return run


@pytest.mark.filterwarnings("ignore:Palette images")
@either_plan
@pytest.mark.parametrize("source", ["generated", "real"])
def test_odd_images(same_through, folder_of, parsed, tmp_path, source, choose):
    if source == "real":
        paths = [path for path in real_data("odd-images").glob("*/*") if path.name != "LICENSE"]
        plain = {"rgb_pytorch.jpg", "gray_pytorch.jpg"}
    else:
        paths, plain = write_odd_images(tmp_path), {"colour.jpg", "grey.jpg", "progressive.jpg", "pixel.jpg"}
    dataset = folder_of({path.name: path.read_bytes() for path in paths})
    same_through(store := HarshStore(choose, withhold_decodes=True), dataset, 16)
    parsed.clear()
    assert same_through(store, dataset, 16, seed=1).reused == len(paths)
    assert plain.isdisjoint(parsed)
    assert {path.name for path in paths if path.suffix != ".jpg" or "cmyk" in path.name} <= set(parsed)


def test_an_unparsed_file_is_decoded_when_only_a_note_is_left(same_through, folder_of, noted, parsed):
    dataset = folder_of({"a.jpg": JPEG, "grey.jpg": encode(picture(1).convert("L"), "JPEG")})
    store = noted(dataset, first_node)
    store.drop_values_over(500)
    assert (same_through(store, dataset).decoded, parsed) == (2, [])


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
    with pytest.warns(UserWarning, match="EXIF") as caught:
        assert same_through(HarshStore(), dataset, epochs=3).reused == 2
    assert len(caught) == 2 * 3


@pytest.mark.parametrize("seer", ["step", "collate_fn"])
def test_user_code_sees_the_whole_info(same_through, folder_of, noted, parsed, seer):
    store = noted(dataset := folder_of({"a.jpg": JPEG}))
    dataset.transform = v1.Compose([v1.Resize(9), *([lambda image: repr(image.info)] * (seer == "step"))])
    stats = same_through(store, dataset, collate_fn=list if seer == "collate_fn" else None)
    assert (stats.reused, parsed) == (1, ["a.jpg"])


@pytest.mark.parametrize("step", [v1.Resize(9), v1.Grayscale()], ids=repr)
def test_a_node_of_an_unparsed_file_gives_others_their_own_info(same_through, folder_of, noted, step):
    dataset = folder_of({"a.jpg": JPEG}, v1.Compose([step, v1.ToTensor()]))
    store, chain = noted(dataset, first_node), v1.Compose([step])
    own = Files([dataset.samples[0][0]], lambda path: chain(rgb(path)))
    assert same_through(store, own).steps_reused == 1


@pytest.mark.parametrize("owner", [Image, JpegImagePlugin.JpegImageFile], ids=["Image.open", "_open"])
def test_a_patched_opener_runs(same_through, folder_of, noted, monkeypatch, owner):
    store, calls = noted(dataset := folder_of({"a.jpg": JPEG}), last_node), []
    name = "open" if owner is Image else "_open"
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda argument: calls.append(bool(current.fetch)) or original(argument))
    same_through(store, dataset)
    assert calls == [False, True]


@pytest.mark.xfail(strict=True, reason="the module's name now means the patch", raises=pickle.PicklingError)
def test_a_loader_function_that_was_imported_before_the_first_fetch_still_pickles(same_through, folder_of):
    dataset = folder_of({"a.jpg": JPEG})
    dataset.loader = getattr(folder.pil_loader, "__wrapped__", folder.pil_loader)
    same_through(HarshStore(), dataset)
    assert same_through(HarshStore(), pickle.loads(pickle.dumps(dataset))).decoded == 1
