"""Where Potluck's own set-up can't work, the loader still gives torch's batches, and one line says why."""

import multiprocessing.context
import os
import pwd
import re
import sys
import threading

import PIL
import pytest
import torch
from torch.utils.data import DataLoader, dataloader

import potluck
from potluck.context.torch_internals import PRIVATE_NAMES
from potluck.loader.config import requirements
from tests.support.files import ROOT
from tests.support.parity import assert_same, describe
from tests.support.processes import collect_notices, forget_potluck, in_a_fork


class Threads(multiprocessing.context.ForkContext):
    """A context like the one that MONAI passes for its thread workers."""

    class Process(threading.Thread):
        pid = property(lambda self: os.getpid())

        def run(self):
            try:
                super().run()
            finally:
                torch.utils.data._utils.worker._worker_info = None


def epochs_of_threads(workers):
    said = collect_notices()
    loader = potluck.DataLoader(range(6), 2, num_workers=workers, multiprocessing_context=Threads())
    return [torch.cat(list(loader)).tolist() for _ in range(2)], said()


@pytest.mark.parametrize("workers", [2, "auto"])
def test_thread_workers_get_torchs_iterators(workers):
    epochs, [line] = in_a_fork(epochs_of_threads, workers)
    assert epochs == [list(range(6))] * 2
    assert "using torch's own loader, because its multiprocessing_context (Threads)" in line


def test_only_contexts_of_multiprocessing_are_served():
    multiprocess = pytest.importorskip("multiprocess")
    for method in ("fork", "spawn", "forkserver"):
        assert requirements.unmet(2, multiprocessing.get_context(method)) is None
        assert "multiprocessing_context" in requirements.unmet(2, multiprocess.get_context(method))


def no_passwd_entry(uid):
    raise KeyError(uid)


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_user_without_a_home_folder_runs_alone(monkeypatch, caplog, workers):
    for name in ("HOME", "XDG_STATE_HOME", "POTLUCK_HOME", "POTLUCK_SHARE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", no_passwd_entry)
    assert torch.cat(list(potluck.DataLoader(range(8), 4, num_workers=workers))).tolist() == list(range(8))
    [line] = caplog.messages
    assert "no home folder; set POTLUCK_HOME" in line


def old_pillow():
    PIL.__version__ = "9.5.0.post2"
    del PIL.Image.Image.im


def another_draw(generator_of):
    def change():
        begin = dataloader._BaseDataLoaderIter.__init__

        def drawing(self, loader):
            torch.rand(1, generator=generator_of(loader))
            begin(self, loader)

        dataloader._BaseDataLoaderIter.__init__ = drawing

    return change


def without(name):
    module, _, attribute = name.rpartition(".")
    return lambda: delattr(sys.modules[module], attribute)


def other_arguments():
    torch._C._get_fp32_precision_getter = lambda backend: "none"


def run_after(change):
    """Potluck is imported afresh, as it would be with that release of the library."""
    forget_potluck()
    said = collect_notices()
    change()
    import potluck

    epochs = []
    for cls in (DataLoader, potluck.DataLoader):
        torch.manual_seed(0)
        loader = cls(range(10), 3, shuffle=True)
        epochs.append(describe([*loader, *loader, torch.rand(1)]))
    assert epochs[0] == epochs[1]
    assert all(callable(getattr(potluck, name)) for name in potluck.__all__)
    return said()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (old_pillow, "Pillow 11 or newer, and this is 9.5.0"),
        (another_draw(lambda loader: loader.generator), "another order"),
        (another_draw(lambda loader: None), "another order"),
        (without("torch._utils.ExceptionWrapper"), "ExceptionWrapper"),
        (without("torch.utils.data._utils.worker._generate_state"), "_generate_state"),
        (without("torch.jit._builtins._register_builtin"), "_register_builtin"),
        (without("torch._C._dynamo.eval_frame.set_code_exec_strategy"), "set_code_exec_strategy"),
        (other_arguments, "_get_fp32_precision_getter"),
    ],
)
def test_a_library_that_has_changed_gets_torchs_iterators(change, why):
    [line] = in_a_fork(run_after, change)
    assert line.startswith("potluck: using torch's own loader, because ")
    assert why in line


def test_this_torch_is_served_and_checking_it_draws_nothing(caplog):
    requirements._unknown_library.cache_clear()
    loader = assert_same(lambda cls: cls(range(10), 3, shuffle=True))
    assert (loader.stats().samples, caplog.messages) == (20, [])


def test_every_private_name_of_torch_in_the_source_is_checked():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    used = set(re.findall(r"(?<![\w\"])torch(?:\.[a-z]+)*\._[A-Za-z][\w.]*\w", source))
    used = {name for name in used if "._cuda_" not in name}  # Only `tune` uses one, and only on a GPU.
    assert len(used) > 10
    assert [name for name in used if not any(known.startswith(name) for known in PRIVATE_NAMES)] == []


def changed_decoder(image_folder):
    from torchvision import datasets, io

    said = collect_notices()
    sys.modules["potluck.patches.registry"].waiting["torchvision.io"] = lambda io: io.renamed
    dataset = datasets.ImageFolder(image_folder, loader=io.decode_image)
    assert_same(lambda cls: cls(dataset, None))
    return said()


def test_a_patch_that_no_longer_fits_leaves_the_library_alone(image_folder):
    [line] = in_a_fork(changed_decoder, image_folder)
    assert "torchvision.io runs its own code" in line
