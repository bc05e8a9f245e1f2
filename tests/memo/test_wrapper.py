"""The wrapper passes for what it wraps."""

import copy
import functools
import inspect
import pickle

import pytest
import torch

from potluck import shared
from tests.support.parity import describe
from tests.support.shared_functions import Layer, Methods, key, scaled


def plain(number):
    return number + 1


def test_it_keeps_the_name_and_the_signature():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Has a docstring.")
    assert scaled.__module__ == "tests.support.shared_functions"
    assert str(inspect.signature(scaled)) == "(number, offset=1)"
    assert str(inspect.signature(Methods().load)) == "(index)"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "wrapper",
    [scaled, shared(abs, version=1), shared(functools.partial(pow, 2)), shared(Layer()), Methods().load],
)
def test_a_copy_is_shared_and_has_the_same_key(wrapper, duplicate):
    other = duplicate(wrapper)
    assert type(other) is type(wrapper)
    assert describe(other(3)) == describe(wrapper(3))
    assert key(other, 3) == key(wrapper, 3)


def test_attributes_are_the_originals():
    wrapper = shared(layer := Layer())
    wrapper.weights = torch.ones(4)
    assert wrapper.weights is layer.weights
    assert copy.deepcopy(wrapper).weights is not layer.weights
    del wrapper.settings
    assert not hasattr(wrapper, "settings")


def test_a_module_stays_a_module():
    wrapper = shared(Layer())
    assert wrapper.eval().double() is wrapper
    assert (
        torch.nn.Sequential(wrapper).state_dict().keys() == torch.nn.Sequential(Layer()).state_dict().keys()
    )


def test_it_binds_as_the_original_does():
    class Holder:
        step = shared(Layer())
        static = shared(staticmethod(plain))
        of_class = shared(classmethod(lambda cls, number: (cls, number)))

    assert (Holder().step(0).sum(), Holder().static(1), Holder().of_class(1)) == (0, 2, (Holder, 1))


@pytest.mark.parametrize("wrong", [3, None, Layer])
def test_only_functions_and_callable_objects_can_be_shared(wrong):
    with pytest.raises(TypeError, match=r"shared\(\)"):
        shared(wrong)
