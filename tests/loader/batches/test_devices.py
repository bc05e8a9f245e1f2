"""`device=`. Without a GPU, the calls to the accelerator go to a pretended one that records them."""

import dataclasses
from collections import namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

import potluck
from potluck.loader.batches.transfer import Transfer
from tests.support.gpus import PretendedGpus
from tests.support.loader_datasets import Made, identity, wide
from tests.support.processes import wait_until
from tests.support.tuning_datasets import tune

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: object


def nested(index):
    one = torch.full((2,), index)
    packed = torch.nn.utils.rnn.pack_sequence([one])
    return {"a": [one, (one, "text")], "b": Pair(Frozen([one]), SimpleNamespace(x=one)), "c": packed}


@pytest.mark.parametrize(("workers", "disabled"), [(0, "0"), (1, "0"), ("auto", "0"), (0, "1")])
def test_any_nesting_arrives(workers, disabled, monkeypatch):
    monkeypatch.setenv("POTLUCK_DISABLE", disabled)
    (batch,) = potluck.DataLoader(
        Made(nested, 1), None, num_workers=workers, collate_fn=identity, device="meta"
    )
    tensors = batch["a"][0], batch["a"][1][0], batch["b"].first.inner[0], batch["b"].second.x, batch["c"].data
    assert all(tensor.is_meta for tensor in tensors)
    assert (batch["a"][1][1], batch["c"].batch_sizes.device.type) == ("text", "cpu")


def test_the_datasets_own_containers_are_untouched():
    sample = [{"x": torch.ones(1)}, MappingProxyType({"x": torch.ones(1)})]
    (batch,) = potluck.DataLoader([sample], None, collate_fn=identity, device="meta")
    assert [part["x"].is_meta for part in (*batch, *sample)] == [True, True, False, False]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_missing_device_is_named(workers):
    with pytest.raises(RuntimeError, match="device='cuda:99' can't be used"):
        iter(potluck.DataLoader([1], num_workers=workers, device="cuda:99"))


@pytest.fixture
def gpus(monkeypatch):
    with PretendedGpus(monkeypatch) as gpus:
        yield gpus


@pytest.fixture
def calls(gpus):
    return gpus.calls


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_each_batch_is_copied_once_waited_for_and_recorded(calls, workers):
    for number, batch in enumerate(potluck.DataLoader(Made(wide), num_workers=workers, device="cuda")):
        assert batch.unique().tolist() == [number]
        assert [name for name, n in calls if n == number] == ["copy", "wait", "record"]
        assert max(n for _, n in calls) <= number + 1
    assert number == 7


def test_the_next_batch_is_copied_ahead_and_is_not_counted_as_delivered(calls):
    loader, another = (potluck.DataLoader(Made(wide), num_workers=1, device="cuda") for _ in range(2))
    batches = iter(loader)
    wait_until(lambda: batches._pinners[0]._received.qsize() == 2, "two batches are staged")
    next(batches)
    assert calls[-1] == ("copy", 1)
    another.load_state_dict(loader.state_dict())
    assert [int(batch.max()) for batch in another] == list(range(1, 8))


def test_tune_copes():
    dataset = Made(lambda index: 1 // (index != 3) * torch.ones(2), 40)
    loader = potluck.DataLoader(dataset, 2, on_error="skip", device="meta")
    seen = set()
    tuning = potluck.tune(
        loader, step=lambda b: seen.add(b.device.type), max_workers=1, max_prefetch=1, trial_seconds=0.05
    )
    assert seen == {"meta"}
    assert [batch.is_meta for batch in tuning.loader()] == [True] * 20


@pytest.mark.parametrize(("workers", "disabled"), [(0, "0"), (1, "0"), ("auto", "0"), (1, "1")])
def test_only_the_named_gpu_gets_a_context(gpus, workers, disabled, monkeypatch):
    monkeypatch.setenv("POTLUCK_DISABLE", disabled)
    assert len(list(potluck.DataLoader(Made(wide), num_workers=workers, device="cuda:1"))) == 8
    assert gpus.contexts == {1}


@pytest.mark.parametrize(("workers", "disabled"), [(2, "0"), ("auto", "0"), (2, "1")])
@pytest.mark.parametrize("option", [{"device": "cuda"}, {"pin_memory": True}], ids=["device", "pinned"])
def test_workers_are_forked_before_the_accelerator_starts(gpus, workers, disabled, option, monkeypatch):
    monkeypatch.setenv("POTLUCK_DISABLE", disabled)
    dataset = Made(lambda _: gpus.started, 4)
    assert not any(potluck.DataLoader(dataset, None, num_workers=workers, **option))
    assert gpus.started


def test_auto_counts_pinned_blocks_at_their_real_size(gpus):
    dataset = Made(lambda index: {"x": torch.full((5000,), float(index)), "y": [torch.ones(3), "text"]})
    batches = iter(potluck.DataLoader(dataset, None, num_workers="auto", pin_memory=True))
    assert len(list(batches)) == 8
    blocks, rest = divmod(batches._controller.footprints.pinned, 32768 + 16)
    assert (blocks > 0, rest) == (True, 0)


def test_tune_uses_the_loaders_transfer_and_waits_for_every_gpu_in_use(gpus):
    def step(batch):
        assert batch.pop("x").arrived
        gpus.contexts.add(3)

    loader = potluck.DataLoader(Made(lambda index: {"x": wide(index)}, 40), device="cuda:1")
    tune(loader, step=step)
    assert {gpu for name, gpu in gpus.calls if name == "synchronize"} == gpus.contexts == {1, 3}
    assert {name for name, _ in gpus.calls} == {"copy", "wait", "record", "synchronize"}


def test_a_buffer_that_is_already_pinned_is_not_sent_itself(calls, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    buffer = torch.ones(2)
    staged = Transfer(torch.device("cuda", 0)).stage(buffer)
    buffer.zero_()
    assert staged.tolist() == [1, 1]
