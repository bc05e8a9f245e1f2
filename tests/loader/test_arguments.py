"""Each of torch's arguments, on map-style datasets."""

import contextlib
import inspect
import warnings

import pytest
import torch
from torch.utils import data

import potluck
from tests.support.loader_datasets import Made, Noisy, draws, identity, reseed_numpy, wide_and_random
from tests.support.parity import assert_same, describe

BOTH = (data.DataLoader, potluck.DataLoader)

CASES = {
    "defaults": dict,
    "shuffle": lambda: {"batch_size": 3, "shuffle": True},
    "drop_last": lambda: {"batch_size": 4, "drop_last": True},
    "no batching": lambda: {"batch_size": None, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "collate_fn": lambda: {"batch_size": 3, "collate_fn": lambda s: (data.default_collate(s), draws())},
    "collate_fn without batching": lambda: {"batch_size": None, "collate_fn": identity},
    "weighted": lambda: {"batch_size": 2, "sampler": data.WeightedRandomSampler(range(1, 12), 9)},
    "tensor indices": lambda: {"batch_size": 2, "sampler": torch.randperm(100_000)[:7]},
    "string indices": lambda: {"batch_size": 2, "sampler": ["a", "b", "c"]},
    "batch_sampler": lambda: {"batch_sampler": [[3], (1, 1, 2), range(4), torch.tensor([5, 6])]},
    "empty": lambda: {"sampler": []},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", CASES)
def test_arguments(case, workers):
    assert_same(lambda cls: cls(Noisy(), num_workers=workers, **CASES[case]()))


@pytest.mark.parametrize("options", [{"prefetch_factor": 1}, {"prefetch_factor": 9}, {"timeout": 60}])
def test_worker_arguments(options):
    assert_same(lambda cls: cls(Noisy(), 2, True, num_workers=3, **options))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_start_methods(method):
    def build(cls):
        # A start method doesn't change torch's batches, and a new interpreter takes seconds.
        context = method if cls is potluck.DataLoader else "fork"
        options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": reseed_numpy}
        return cls(Made(wide_and_random), 2, True, multiprocessing_context=context, **options)

    assert assert_same(build).multiprocessing_context.get_start_method() == method


@pytest.mark.parametrize("loader_class", BOTH)
def test_a_lambda_under_spawn_names_its_cause(loader_class):
    loader = loader_class(Made(lambda index: index), num_workers=1, multiprocessing_context="spawn")
    warning = pytest.warns(UserWarning, match="Got pickle error when")
    is_silent = loader_class is data.DataLoader and torch.__version__ < "2.14"  # Seen of torch 2.9.
    with contextlib.nullcontext() if is_silent else warning, pytest.raises(Exception, match="lambda"):
        iter(loader)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("enabled", [True, False])
def test_getitems(workers, enabled):
    class Batched(Noisy):
        __getitems__ = (lambda self, indices: {"indices": indices, "draws": draws()}) if enabled else None

    assert_same(lambda cls: cls(Batched(), 4, num_workers=workers, collate_fn=identity))


def test_draws_differ_between_workers_and_epochs():
    loader = assert_same(lambda cls: cls(Made(lambda _: draws(), 4), None, num_workers=2))
    samples = [*loader, *loader]
    assert len({repr(describe(draw)) for sample in samples for draw in sample}) == 3 * 8


def test_worker_init_fn_set_later_runs_after_seeding_on_the_real_dataset():
    def init(worker):
        data.get_worker_info().dataset.epoch = (worker, *draws())
        torch.manual_seed(worker)

    def build(cls):
        loader = cls(Noisy(), 2, num_workers=2)
        loader.worker_init_fn = init
        return loader

    assert next(iter(assert_same(build)))[1][0].tolist() == [0, 0]


def test_the_signature_starts_as_torchs():
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls.__init__).parameters.values()]
        for cls in BOTH
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"num_workers": 1.5},
        {"timeout": -1},
        {"timeout": 1},
        {"batch_size": 0},
        {"batch_size": None, "drop_last": True},
        {"prefetch_factor": 2},
        {"num_workers": 1, "prefetch_factor": 0},
        {"num_workers": 1, "prefetch_factor": -1},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"sampler": 3},
        {"generator": 3},
        {"multiprocessing_context": "fork"},
        {"num_workers": 1, "multiprocessing_context": "thread"},
        {"num_workers": 1, "multiprocessing_context": 3},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From torch's `__del__`.
def test_a_bad_argument_gets_torchs_error(options):
    def error_of(cls):
        with pytest.raises((ValueError, TypeError, AssertionError)) as raised:
            list(cls(Noisy(), **options))
        return raised.type, str(raised.value)

    ours, (kind, text) = error_of(potluck.DataLoader), error_of(data.DataLoader)
    assert ours == (kind, text or ours[1])  # Some of torch 2.9's assertions have no text.


@pytest.mark.parametrize("loader_class", BOTH)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From torch's `__del__`.
def test_workers_that_are_set_later_without_a_prefetch_factor_get_torchs_error(loader_class):
    loader = loader_class(range(4))
    loader.num_workers = 1
    with pytest.raises(TypeError, match="NoneType"):
        iter(loader)


def test_too_many_workers_warn_as_under_torch(monkeypatch):
    def warnings_of(cls):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(cls(Noisy(), num_workers=2))
        return [str(warning.message) for warning in caught if warning.category is UserWarning]

    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    assert warnings_of(potluck.DataLoader) == warnings_of(data.DataLoader) != []
