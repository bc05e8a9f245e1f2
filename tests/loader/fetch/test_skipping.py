"""`on_error="skip"`, and the note on an exception without it."""

import pytest
import torch
from torch.utils import data
from torchvision import datasets, transforms

import potluck
from tests.support.files import write_image_folder
from tests.support.loader_datasets import Made


def failing(bad, length=12):
    def make(index):
        if index in bad:
            raise FileNotFoundError(2, "No such file", f"/photos/{index}.jpg")
        return index

    return Made(make, length)


class Batched:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitems__(self, indices):
        return [self.dataset[index] for index in indices]


class Mapped(data.IterableDataset):
    def __init__(self, dataset, lazily=False):
        self.dataset, self.lazily = dataset, lazily

    def __iter__(self):
        items = map(self.dataset.__getitem__, range(len(self.dataset)))
        return (item for item in items) if self.lazily else items


def epoch(dataset, size=4, **how):
    torch.manual_seed(0)
    loader = potluck.DataLoader(dataset, size, on_error="skip", **how)
    return [torch.as_tensor(batch).reshape(-1).tolist() for batch in loader], loader


@pytest.mark.parametrize("workers", [0, 1])
def test_the_default_raises_with_a_note(workers):
    with pytest.raises(FileNotFoundError) as raised:
        list(potluck.DataLoader(data.Subset(failing({7}), [6, 7]), 2, num_workers=workers))
    assert raised.value.__notes__ == ["Raised while loading index 1, file '/photos/7.jpg'."]
    assert "Raised while" not in str(raised.value)


@pytest.mark.parametrize("workers", [0, 1, "auto"])
@pytest.mark.parametrize("wrap", [lambda d: d, Batched, lambda d: data.Subset(d, range(12))])
def test_failures_are_replaced_counted_and_logged_once(workers, wrap, caplog):
    bad = {0, 1, 2, 3, 9}
    batches, loader = epoch(wrap(failing(bad)), num_workers=workers)
    assert [len(batch) for batch in batches] == [4, 4, 4]
    assert set().union(*batches) == set(range(12)) - bad
    list(loader)
    assert loader.stats().skipped == 10
    assert len(logged := [text for text in caplog.messages if "skipped" in text]) == 5
    assert "index 0, file '/photos/0.jpg': FileNotFoundError" in logged[0]
    assert epoch(wrap(failing(bad)))[0] == batches


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: data.SubsetRandomSampler(range(0, 12, 2)),
        lambda: data.DistributedSampler(range(12), 2, 0, shuffle=False),
        lambda: iter(range(0, 12, 2)),
    ],
)
def test_replacements_are_the_samplers_own(sampler, size):
    seen = [index for batch in epoch(failing({0, 2, 4, 6}), size, sampler=sampler())[0] for index in batch]
    assert (len(seen), set(seen)) == (6, {8, 10})


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [failing(range(12)), failing(range(0, 2000, 10), 2000)])
def test_it_stops_with_the_first_cause(dataset, workers):
    with pytest.raises(FileNotFoundError, match=r"/photos/0\.jpg") as raised:
        epoch(dataset, 50, num_workers=workers)
    assert "has stopped" in raised.value.__notes__[-1]


def test_many_failures_that_are_a_small_share():
    assert epoch(failing(range(49, 7500, 50), 7500), 500)[1].stats().skipped == 150


@pytest.mark.parametrize("workers", [0, 1])
def test_streams(workers):
    batches, loader = epoch(Mapped(failing({0, 1, 6}, 7)), num_workers=workers)
    assert (batches, loader.stats().skipped) == ([[2, 3, 4, 5]], 3)
    with pytest.raises(FileNotFoundError, match="an exception ends a generator"):
        epoch(Mapped(failing({1}), lazily=True), num_workers=workers)
    with pytest.raises(FileNotFoundError, match="has stopped"):
        epoch(Mapped(failing(range(12))), num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_wraps_a_generator_does_not_end_silently(workers):
    class Wrapping(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(int, Mapped(failing({1}), lazily=True))

    with pytest.raises(FileNotFoundError, match="an exception ends a generator"):
        epoch(Wrapping(), num_workers=workers)


def test_a_damaged_image_among_rows_that_kernels_write(tmp_path, caplog):
    chain = transforms.Compose([transforms.Resize((48, 48)), transforms.ToTensor()])
    folder = datasets.ImageFolder(write_image_folder(tmp_path / "images", 8), chain)
    good = [folder[index][0] for index in range(8)]
    with open(path := folder.samples[2][0], "r+b") as file:
        file.truncate(900)
    ((pixels, _),) = potluck.DataLoader(folder, 8, num_workers=1, on_error="skip")
    rows = [[torch.equal(row, one) for one in good].index(True) for row in pixels]
    assert rows.pop(2) != 2
    assert rows == [0, 1, 3, 4, 5, 6, 7]
    assert path in caplog.text


@pytest.mark.parametrize("how", [{"on_error": "ignore"}, {"device": "gpu"}, {"device": 1.5}])
def test_wrong_arguments(how):
    with pytest.raises(ValueError, match=f"{next(iter(how))} must be"):
        potluck.DataLoader([1], **how)


def test_control_characters_of_an_error_are_escaped_in_the_log(caplog):
    def load(index):
        if index == 3:
            raise ValueError("cannot read \x1b[2J\u202e.jpg\x07")
        return index

    list(potluck.DataLoader(Made(load), 4, on_error="skip"))
    assert caplog.messages == [r"potluck: skipped index 3: ValueError: cannot read \x1b[2J\u202e.jpg\x07"]
