"""The one way to use the pool leaves no pin and no claim behind, and counts only the hits that were used."""

import pytest

from potluck.cache.front import Lookup, get, get_or_compute
from potluck.context.counters import Counters
from tests.support.stores import HarshStore


@pytest.fixture
def store():
    yield (store := HarshStore())
    assert (store.pins, store.claims) == (0, set())


def copy(held):
    return bytes(held.data)


def fail(*_):
    raise KeyError("failed")


@pytest.mark.parametrize(("is_step", "reused"), [(False, 2), (True, 0)])
def test_a_value_is_computed_once_under_a_claim(store, is_step, reused):
    def lookup():
        return Lookup(store, counters, b"key", b"node", is_step=is_step)

    def compute():
        assert store.claims == {b"key"}
        first.publish(b"val", b"ue")
        return b"fresh"

    counters = Counters()
    first = lookup()
    assert get(first, copy) is None
    assert get_or_compute(first, copy, compute) == b"fresh"
    assert get_or_compute(lookup(), copy, fail) == get(lookup(), copy) == b"value"
    assert (counters.hits[b"node"], counters.reused) == (2, reused)


def test_a_value_that_is_declined_is_computed_and_not_counted(store):
    store.publish(b"key", b"value")
    lookup = Lookup(store, counters := Counters(), b"key", b"node")
    assert get_or_compute(lookup, lambda held: None, lambda: b"fresh") == b"fresh"
    assert (lookup.found, lookup.has_room(), counters.hits[b"node"], counters.reused) == (True, False, 0, 0)


@pytest.mark.parametrize("pooled", [False, True])
def test_an_error_passes_through(store, pooled):
    if pooled:
        store.publish(b"key", b"value")
    with pytest.raises(KeyError, match="failed"):
        get_or_compute(Lookup(store, Counters(), b"key", None), fail, fail)


def test_a_pin_can_be_kept(store):
    store.publish(b"key", b"value")
    held = get_or_compute(Lookup(store, Counters(), b"key", None), lambda held: held, fail, keep_pin=True)
    assert held.data == b"value"
    held.release()
