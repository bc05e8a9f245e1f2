"""Inside a fetch, torchvision's conversion to float and normalisation get kernels, and give the same."""

import functools
import itertools
import warnings

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional as f1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as f2

import potluck
from potluck.context.originals import is_original
from potluck.patches import tensors
from potluck.transforms import kernels
from tests.support.kernel_paths import forced_path
from tests.support.loader_datasets import Made, identity
from tests.support.parity import assert_same, describe
from tests.support.processes import in_a_fork

MEAN, STD = [0.485, 0.456, 0.406, 0.5], [0.229, 0.224, 0.225, 3]
CONVERSIONS = [
    f1.convert_image_dtype,
    f2.convert_image_dtype,
    v1.ConvertImageDtype(torch.float32),
    v2.ToDtype(torch.float32, scale=True),
]
both_versions = pytest.mark.parametrize("normalize", [f1.normalize, f2.normalize], ids=["v1", "v2"])


def levels(channels=3, last=False, height=23, width=41):
    made = (torch.arange(channels * height * width) * 7).byte()
    return made.view(height, width, channels).permute(2, 0, 1) if last else made.view(channels, height, width)


def floats(*form):
    return levels(*form) / 251


def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = (type(error), str(error))
    resizable = type(result) is torch.Tensor and result.untyped_storage().resizable()
    return describe(result), resizable, [str(warning.message) for warning in caught]


def fused(call, instead=None):
    """How many kernels ran for a call inside a fetch, which must do as it does outside."""
    loader = potluck.DataLoader(Made(lambda _: outcome(instead or call), 1), None, collate_fn=identity)
    assert list(loader) == [outcome(call)]
    return loader.stats().fused


@pytest.mark.parametrize("path", kernels.paths())
def test_each_form_of_image_on_each_path(path):
    def calls():
        results = []
        for channels, last, width in itertools.product(range(1, 5), [False, True], [2, 41, 131]):
            form, mean, std = (channels, last, 23, width), MEAN[:channels], STD[:channels]
            made = [convert(levels(*form)) for convert in CONVERSIONS]
            made += [f.normalize(floats(*form), mean, std) for f in (f1, f2)]
            results += [(image, image.untyped_storage().resizable(), image._base) for image in made]
        return results

    with forced_path(path):
        assert fused(calls) == 24 * 6


@both_versions
@pytest.mark.parametrize("kind", [tuple, torch.tensor, np.array, lambda v: v[:1], lambda v: v[0]])
def test_each_kind_of_mean(normalize, kind):
    assert fused(lambda: normalize(floats(), kind(MEAN[:3]), std=kind(STD[:3]))) == 1


@both_versions
def test_values_that_are_not_finite_or_are_tiny(normalize):
    image = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 0, 1e-44, 3e38, -3e38]).repeat(3, 9, 1)
    assert fused(lambda: normalize(image, [0, -0.0, 1e38], [1e-40, -1, 0.1])) == 1


@both_versions
def test_in_place(normalize):
    def call():
        image, weight = floats(), torch.ones((), requires_grad=True)
        product = (image * weight).sum()
        assert normalize(image, MEAN[:3], STD[:3], inplace=True) is image
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()
        return image

    assert fused(call) == 1


class Tagged(torch.Tensor):
    pass


ODD_IMAGES = {
    "cropped": lambda image: image[:, 2:9, 3:],
    "transposed": lambda image: image.transpose(1, 2),
    "expanded": lambda image: image[:1].expand(3, -1, -1),
    "one row": lambda image: image[:, :1].clone(),
    "empty": lambda image: image[:, :0],
    "a batch": lambda image: image[None],
    "a matrix": lambda image: image[0],
    "wider type": lambda image: image.double(),
    "subclass": lambda image: image.as_subclass(Tagged),
    "gradient": lambda image: image.float().requires_grad_(),
    "sparse": lambda image: image.to_sparse(),
    "array": lambda image: image.numpy(),
}


@pytest.mark.parametrize("odd", ODD_IMAGES.values(), ids=ODD_IMAGES)
def test_other_images_are_left_to_torchvision(odd):
    calls = [lambda convert=convert: convert(odd(levels())) for convert in CONVERSIONS]
    calls += [lambda f=f: f.normalize(odd(floats()), [0.5], [0.2]) for f in (f1, f2)]
    assert fused(lambda: [outcome(call)[0::2] for call in calls]) == 0


@both_versions
def test_other_arguments_are_left_to_torchvision(normalize):
    odd = [
        [],
        [1, 2],
        [torch.nan],
        [1e39],
        "abc",
        None,
        [[1.0]],
        [True],
        torch.ones(3, 1, 1),
        np.ones(3)[::-1],
    ]
    odd.append(torch.ones(3, requires_grad=True))
    cases = [(one, [1.0]) for one in odd] + [([0.0], one) for one in [*odd, [0], [1e-60]]] + [([0.0],)]
    assert fused(lambda: [outcome(lambda case=case: normalize(floats(), *case)) for case in cases]) == 0


@both_versions
def test_modes_tracers_and_function_transforms_see_torchvisions_operators(normalize):
    def step(image):
        return normalize(image, [0.5], [0.2])

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.names = [*vars(self).get("names", []), func.__name__]
            return func(*args, **(kwargs or {}))

    def calls():
        with Noting() as noted:
            step(floats())
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(step(forward_ad.make_dual(floats(), floats()))).tangent
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            traced = torch.jit.trace(step, floats(), check_trace=False)(floats() + 1)
        return noted.names, tangent, traced, torch.vmap(step)(floats()[None])

    calls()  # Some warn only once.
    assert fused(calls) == 0


def test_under_inference_mode():
    def call():
        with torch.inference_mode():
            image = f2.normalize(f2.to_dtype(levels(), scale=True), [0.5], [0.2])
        return image, image.is_inference(), outcome(lambda: f2.normalize(image, [0.5], [0.2], inplace=True))

    assert fused(call) == 2


def chain(v):
    return torch.nn.Sequential(v.ConvertImageDtype(torch.float32), v.Normalize(MEAN[:3], STD[:3]))


def in_functions(image):
    return f2.normalize(f2.to_dtype(image, torch.float32, True), [0.5], [0.2])


def compiled_and_scripted():
    warnings.simplefilter("ignore")
    assert fused(lambda: chain(v1)(levels())) == 2
    compiled = functools.partial(torch.compile, backend="eager", fullgraph=True)
    # Dynamo refuses v1's own Normalize, and TorchScript v2's classes.
    cases = [(chain(v1), torch.jit.script), (chain(v1)[:1], compiled), (chain(v2), compiled)]
    for plain, build in [*cases, (in_functions, torch.jit.script)]:
        steps = build(plain)
        assert fused(lambda plain=plain: plain(levels()), lambda steps=steps: steps(levels())) == 0
        assert describe(steps(levels())) == describe(plain(levels()))
    return all(map(is_original, (f1.F_t.normalize, f2.normalize_image, f2.to_dtype_image)))


def test_the_patched_functions_can_still_be_compiled_and_scripted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Dynamo would start CUDA in the fork.
    assert in_a_fork(compiled_and_scripted)


def test_a_release_with_other_arithmetic_keeps_its_own_code():
    assert tensors._convert(lambda image, dtype: image.to(dtype) / 256, levels(), torch.float32) is None


@pytest.mark.parametrize("workers", [0, 1])
def test_v2_with_several_inputs(workers):
    steps = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN[:3], STD[:3])])

    def make(index):
        return steps(tv_tensors.Image(levels(3, True) + index), tv_tensors.Mask(levels(1)))

    loader = assert_same(
        lambda cls: cls(Made(make, 4), 2, num_workers=workers, collate_fn=identity), epochs=1
    )
    assert loader.stats().fused == 8


def test_arrays_become_tensors():
    arrays = [levels(channels, True).permute(1, 2, 0).numpy() for channels in (1, 2, 3, 4)]
    arrays.append(arrays[0][:, :, 0])
    odd = [
        arrays[2][::2],
        arrays[2][:1],
        arrays[2].astype(np.int16),
        arrays[2][None],
        np.zeros((4, 4, 5), "B"),
    ]

    def own(array):
        return tensors.array_to_tensor(array)

    assert [fused(lambda one=one: f1.to_tensor(one), lambda one=one: own(one)) for one in arrays] == [1] * 5
    assert fused(lambda: [own(array) for array in odd]) == 0
    assert own(arrays[0]) is None
