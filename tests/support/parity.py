"""Running one case through torch's loader and through Potluck's, and comparing all that a script can see."""

import dataclasses
import random

import numpy as np
import torch
import xxhash
from PIL import Image

import potluck


def describe(value):
    """Plain data that is equal only for values that are equal bit for bit, types and strides included."""
    if isinstance(value, torch.Tensor):
        dense = value.detach() if type(value) is torch.Tensor else value.detach().as_subclass(torch.Tensor)
        strides = dense.stride() if dense.layout == torch.strided else dense.layout
        flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense.to_dense()).reshape(-1)
        digest = xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy())
        extras = {name: describe(item) for name, item in vars(value).items()}
        return (type(value), value.dtype, tuple(value.shape), strides, value.requires_grad, digest, extras)
    if isinstance(value, np.ndarray):
        content = (
            describe(value.tolist()) if value.dtype == object else xxhash.xxh3_128_hexdigest(value.tobytes())
        )
        return (type(value), value.dtype, value.shape, value.strides, content)
    if isinstance(value, Image.Image):
        digest = xxhash.xxh3_128_hexdigest(value.tobytes())
        return (
            type(value),
            value.mode,
            value.size,
            value.format,
            value.getpalette(),
            describe(value.info),
            digest,
        )
    if isinstance(value, dict):
        return (type(value), [(key, describe(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return (type(value), [describe(item) for item in value])
    if dataclasses.is_dataclass(value):
        return (type(value), describe(vars(value)))
    return (type(value), repr(value))


def describe_error(error):
    """A worker's traceback has different frames under the two loaders, so only its two ends are compared."""
    lines = str(error).replace("\\n", "\n").strip().splitlines() or [""]
    return ("raised", type(error), lines[0], lines[-1])


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generator_states(loader):
    own = loader.generator and describe(loader.generator.get_state())
    return hash(random.getstate()), describe(np.random.get_state()), describe(torch.get_rng_state()), own


def read_epoch(loader, limit=None):
    """Each batch or exception, with the generators' states after it. Iteration goes on after an exception."""
    events, batches = [], iter(loader)
    while len(events) != limit:
        try:
            event = describe(next(batches))
        except StopIteration:
            break
        except Exception as error:
            event = describe_error(error)
        events.append((event, generator_states(loader)))
        assert len(events) < 100_000, "the epoch does not end"
    return [*events, ("end", generator_states(loader))]


def record(loader_class, build, epochs=2, limit=None, between=None, seed=0):
    seed_everything(seed)
    loader, events = build(loader_class), []
    for epoch in range(epochs):
        events += read_epoch(loader, limit)
        if between:
            between(loader, epoch)
    return loader, events


def assert_same(build, *, errors=False, **how):
    """`build(loader_class)` makes a new dataset and its loader. Returns Potluck's loader.

    `errors` says whether the case is meant to raise, so that a broken case can't pass by failing alike twice.
    It is None for generated cases, whose test must then count those that did their work.
    """
    _, expected = record(torch.utils.data.DataLoader, build, **how)
    loader, actual = record(potluck.DataLoader, build, **how)
    raised = [event for event, _ in expected if event[0] == "raised"]
    assert errors is None or bool(raised) == errors, raised[:1]
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=False)):
        assert ours == theirs, f"event {number} differs"
    assert len(actual) == len(expected)
    return loader
