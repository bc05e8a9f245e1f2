"""A key differs whenever the result could, and only then where that is safe."""

import argparse
import collections
import functools
import io
import os
import random
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import potluck
from potluck.cache.values import Unshareable
from potluck.memo import packages
from tests.support.files import picture
from tests.support.shared_functions import Layer, key

PRELUDE = """
import argparse, functools, types, numpy as np, torch, potluck
from torchvision import transforms as T
args = argparse.Namespace(n=1, lr=1)
config = {"n": 1, "lr": 1}
helpers = types.ModuleType("helpers")
exec("N = LR = 1\\ndef get(): return N", vars(helpers))
N = 1
class Base:
    k = 1
    def __init__(self): self.n, self.lr, self.args = 1, 1, args
    def get(self): return self.n
    @property
    def twice(self): return 2 * self.args.n
class Child(Base):
    def get(self): return super().get()
class Slotted:
    __slots__ = ("n",)
class Dynamic:
    def __getattr__(self, name): return N
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.args, self.inner = args, torch.nn.Linear(1, 1)
    def forward(self, x): return self.inner(x) * self.args.n
o, child, slotted, dynamic, net, table = Base(), Child(), Slotted(), Dynamic(), Net(), np.zeros(3)
rows = [1, 2, 3]
def shifted(x):
    x += 1
    return rows[x]
def recursive(x): return rows[x] + (recursive(x - 1) if x else 0)
def closing(value): return lambda x: value.n
"""
# A function, a change that it can see, and perhaps one that it can't.
CHANGES = [
    ("lambda x: N", "N = 2", "unused = 2"),
    ("lambda x: N", "N = 1.0", ""),
    ("lambda x: N", "N = True", ""),
    ("lambda x: args.n", "args.n = 2", "args.lr = 2"),
    ("lambda x: [args.n for _ in x]", "args.n = 2", "args.lr = 2"),
    ("lambda x: getattr(args, x)", "args.lr = 2", ""),
    ("lambda x: (args if x else o).n", "args.n = 2", "o.lr = 2"),
    ("lambda x: config['n']", "config['n'] = 2", "config['lr'] = 2"),
    ("lambda x: config.get('n', 3)", "config['n'] = 2", "config['lr'] = 2"),
    ("lambda x: config.get('m', 3)", "config['m'] = 2", ""),
    ("lambda x: config.get('n' + x)", "config['lr'] = 2", ""),
    ("lambda x: rows[x]", "rows[1] = 0", "rows[2] = 0"),
    ("lambda x: table[x]", "table[1] = 1", "table[2] = 1"),
    ("lambda x: rows[x + 1]", "rows[2] = 0", ""),
    ("lambda x: [rows[x] for x in (0, 2)]", "rows[2] = 0", ""),
    ("lambda x: (lambda x: rows[x])(2)", "rows[2] = 0", ""),
    ("lambda x, y=2: rows[y]", "rows[2] = 0", ""),
    ("functools.partial(lambda y, x: rows[y], 2)", "rows[2] = 0", "rows[1] = 0"),
    ("shifted", "rows[2] = 0", ""),
    ("recursive", "rows[0] = 0", ""),
    ("lambda x: config[x]", "config['lr'] = 2", ""),
    ("lambda x: list(config)", "config['n'] = config.pop('n')", ""),
    ("lambda x: helpers.get()", "helpers.N = 2", "helpers.LR = 2"),
    ("lambda x: helpers.get()", "helpers.get = lambda: 1", ""),
    ("lambda x: helpers.later", "helpers.later = 1", ""),
    ("lambda x: abs(x)", "abs = round", ""),
    ("lambda x, a=args: a.n", "args.n = 2", "args.lr = 2"),
    ("lambda x, *, a=table: a", "table[1] = -0.0", ""),
    ("closing(args)", "args.n = 2", "args.lr = 2"),
    ("functools.partial(lambda x, a: a.n, a=args)", "args.n = 2", "args.lr = 2"),
    ("T.Lambda(functools.partial(lambda x, a: a, a=table))", "table[0] = 1", ""),
    ("lambda x: o.get()", "o.n = 2", "o.lr = 2"),
    ("lambda x: o.get()", "o.get = lambda: 1", ""),
    ("lambda x: o.get()", "Base.get = lambda self: 1", ""),
    ("lambda x: o.twice", "args.n = 2", "args.lr = 2"),
    ("lambda x: o.k", "Base.k = 2", "o.n = 2"),
    ("lambda x: Base.k", "Base.k = 2", ""),
    ("lambda x: Child().k", "Base.k = 2", ""),
    ("child.get", "child.n = 2", ""),
    ("child.get", "Base.get = lambda self: 1", ""),
    ("lambda x: slotted.n", "slotted.n = 2", ""),
    ("lambda x: str(slotted)", "slotted.n = 2", ""),
    ("lambda x: dynamic.anything", "N = 2", ""),
    ("net", "net.inner.weight.data += 1", "args.lr = 2"),
    ("net", "net.eval()", ""),
    ("net", "net.register_forward_hook(lambda *a: 0)", ""),
    ("net", "net.inner.register_forward_hook(lambda *a: 0)", ""),
    ("net", "net.forward = lambda x: x", ""),
    ("torch.no_grad()(lambda x: N)", "N = 2", ""),
    ("functools.wraps(np.load)(lambda x: N)", "N = 2", ""),
    ("T.Compose([potluck.shared(lambda x: N)])", "N = 2", ""),
    ("T.Lambda(lambda x: x * args.n)", "args.n = 2", "args.lr = 2"),
    ("T.RandomCrop(4, padding=2)", "f.padding_mode = 'edge'", ""),
    ("config.get", "config['n'] = 2", ""),
    ("lambda x: f.n", "f.n = 2", ""),
]


@pytest.mark.parametrize(("function", "seen", "unseen"), CHANGES)
def test_a_key_follows_what_the_function_reads(function, seen, unseen):
    script = {"__name__": "__main__"}
    exec(f"{PRELUDE}\nf = {function}", script)
    wrapper = potluck.shared(script["f"])
    before = key(wrapper, 1)
    exec(unseen, script)
    assert key(wrapper, 1) == before
    exec(seen, script)
    assert key(wrapper, 1) != before


def test_different_arguments_have_different_keys():
    grid, same = np.zeros((2, 2)), []
    palette = picture(0).quantize(4)
    recoloured = palette.copy()
    recoloured.putpalette(bytes(12))
    values = [
        *[None, 0, 0.0, -0.0, False, "0", b"0", Path("0"), (0,), [0], {0}, {0: 0}, [[0], 1], [[0, 1]]],
        *[np.float64(0), np.int64(0), grid, grid.T, grid.reshape(4), grid.view(int), torch.from_numpy(grid)],
        *[
            torch.zeros(2, 2),
            torch.zeros(2, 2).T,
            torch.ones(2, 2),
            picture(0),
            picture(1),
            palette,
            recoloured,
        ],
        *[
            [same, same],
            [[], []],
            collections.defaultdict(int),
            collections.defaultdict(list),
            bytearray(b"0"),
        ],
        *[collections.OrderedDict(), {}, np.sin, np.cos, torch.sin, Image.new("1", (1, 1), 1)],
        Image.new("1", (1, 1), 255),
    ]
    assert len({key(lambda x: x, value) for value in values}) == len(values)


def test_compiled_functions_that_name_no_module():
    cv2 = pytest.importorskip("cv2")
    assert key(lambda x: cv2.imread(x), 1) != key(cv2.imread, 1) != key(cv2.resize, 1)


def test_code_and_version_count():
    functions = [lambda x: x + 1, lambda x: x + 2, lambda x: x - 1, lambda x: x + 1.0]
    functions += [potluck.shared(functions[0], version=number) for number in (1, 2)]
    assert len({key(function, 1) for function in functions}) == len(functions)
    assert key(lambda x: x + 1, 1) == key(functions[0], 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_torch_modes_count(mode):
    with mode():
        inside = key(Layer(), 1)
    assert inside != key(Layer(), 1)


@pytest.mark.parametrize(
    ("change", "usual", "other"),
    [
        (torch.set_default_dtype, torch.float32, torch.float64),
        (torch.set_num_threads, torch.get_num_threads(), torch.get_num_threads() + 1),
    ],
)
def test_torch_settings_count(change, usual, other):
    before = key(torch.ones, 1)
    change(other)
    try:
        assert key(torch.ones, 1) != before
    finally:
        change(usual)


def test_a_patched_library_class_counts(monkeypatch):
    before = key(transforms.ToTensor(), 1)
    monkeypatch.setattr(transforms.ToTensor, "__call__", lambda self, image: image)
    assert key(transforms.ToTensor(), 1) != before


def imports_a_users_module(x):
    from tests.support import files

    return files.ROOT


def using(value):
    return lambda x: value(x)


HELPERS = types.ModuleType("helpers")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: os.environ["HOME"], "environment"),
        (using(os.getenv), "environment"),
        (using(os.environ.get), "environment"),
        (lambda x: time.time(), "time.time"),
        (lambda x: hash(x), "builtins.hash"),
        (lambda x: eval(x), "builtins.eval"),
        (lambda x: torch.utils.data.get_worker_info().id, "process"),
        (lambda x: x.stat().st_size, "asks about files"),
        (lambda x: np.random.default_rng().random(), "generator"),
        (lambda x: random.Random().random(), "generator"),
        (using(random.Random(0).random), "generator"),
        (using(np.random.default_rng(0).normal), "generator"),
        (using(argparse.Namespace(generator=np.random.RandomState(0))), "generator"),
        (functools.partial(torch.rand, generator=torch.Generator()), "generator"),
        (using(io.BytesIO().read), "pass a path or the data"),
        (using(iter([1])), "can't be read"),
        (using(functools.cache(lambda x: x)), "cache"),
        (using(HELPERS), "your module"),
        (lambda x: HELPERS.__dict__[x], "your module"),
        (imports_a_users_module, "your module"),
        (using(torch.ones(1, device="meta")), "CPU"),
        (using([[number] for number in range(60_000)]), "too much"),
    ],
)
def test_what_cannot_be_keyed_is_refused(function, reason):
    with pytest.raises(Unshareable, match=reason):
        key(function, 1)


def test_an_image_that_is_not_loaded_is_left_so(image_folder):
    with Image.open(next(image_folder.rglob("*.jpg"))) as image:
        with pytest.raises(Unshareable, match="tied to its file"):
            key(using(len), image)
        assert image.tile
        image.load()
        assert key(using(len), image) == key(using(len), image)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Unshareable, match="pipe"):
        key(lambda x: x, tmp_path / "pipe")
    key(lambda x: x.split("/")[-1].split("."), "and/or\0")


def install(site, version, monkeypatch, direct=None):
    (record := site / f"mel_tools-{version}.dist-info").mkdir(parents=True)
    (record / "RECORD").write_text(f"mels.py,{direct},1\n")
    if direct:
        (record / "direct_url.json").write_text("{}")
    module = types.ModuleType("mels")
    module.__file__ = str(site / "mels.py")
    exec("def mel(x): return x", vars(module))
    monkeypatch.setitem(sys.modules, "mels", module)
    return key(lambda x: module.mel(x), 1)


def test_an_installed_package_is_known_by_its_version(tmp_path, monkeypatch):
    releases = [("1", None), ("1", None), ("2", None), ("2", "one build"), ("2", "another")]
    keys = [install(tmp_path / str(n), v, monkeypatch, direct) for n, (v, direct) in enumerate(releases)]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


def test_a_file_run_under_an_installed_modules_name_is_the_users():
    script = {"__name__": "json"}
    exec("def f(x): return N", script)
    before = key(script["f"], 1)
    script["N"] = 1
    assert key(script["f"], 1) != before


def test_code_that_no_distribution_lists_is_the_users():
    assert packages.version_of("tests.support.files") is None
    assert all(map(packages.version_of, ["json", "math", "numpy.fft", "PIL.Image", "torch._C._nn"]))
