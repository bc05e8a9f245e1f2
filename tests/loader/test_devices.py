"""`device=`. Without a GPU, the calls to the accelerator go to a pretended one that records them."""

import dataclasses
from collections import namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

import potluck
from potluck.loader.transfer import Transfer
from tests.support.loader_datasets import Made, buffer_of, identity, wide
from tests.support.processes import wait_until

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


def test_a_missing_device_is_named():
    with pytest.raises(RuntimeError, match="device='cuda:99' can't be used"):
        iter(potluck.DataLoader([1], device="cuda:99"))


@pytest.fixture
def calls(monkeypatch):
    """An event is the number of the last batch that was copied before it."""
    calls, inside, to = [], [], torch.Tensor.to

    class Side:
        def __init__(self, _):
            pass

        def __enter__(self):
            inside.append(self)

        def __exit__(self, *_):
            inside.pop()

        def record_event(self):
            return next(number for name, number in reversed(calls) if name == "copy")

    def pin_memory(tensor):
        (pinned := tensor.clone()).pinned = True
        return pinned

    def copy_to(tensor, device, non_blocking=False):
        if getattr(device, "type", None) != "cuda":
            return to(tensor, device, non_blocking=non_blocking)
        if getattr(tensor, "arrived", False):
            return tensor
        assert (len(inside), non_blocking, tensor.pinned, buffer_of(tensor)) == (1, True, True, None)
        calls.append(("copy", int(tensor.max())))
        (copy := tensor.clone()).arrived = True
        return copy

    trainers = SimpleNamespace(wait_event=lambda event: calls.append(("wait", event)))
    answers = {"is_available": True, "current_accelerator": torch.device("cuda"), "device_count": 1}
    answers |= {"current_device_index": 0, "set_device_index": None, "current_stream": trainers}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch, "Stream", Side)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", copy_to)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda t, s: s is trainers and calls.append(("record", int(t.max())))
    )
    threads = torch.get_num_threads()
    yield calls
    torch.set_num_threads(threads)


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
    wait_until(lambda: batches._pinners[0]._pinned.qsize() == 2, "two batches are staged")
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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("workers", [0, 2])
def test_on_a_real_device_behind_a_slow_step(workers):
    means = []
    for batch in potluck.DataLoader(Made(wide, 200), num_workers=workers, device="cuda"):
        torch.cuda._sleep(1_000_000)
        means.append(batch.mean())
    assert torch.stack(means).tolist() == list(range(200))


def test_a_buffer_that_is_already_pinned_is_not_sent_itself(calls, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    buffer = torch.ones(2)
    staged = Transfer(torch.device("cuda", 0)).stage(buffer)
    buffer.zero_()
    assert staged.tolist() == [1, 1]
