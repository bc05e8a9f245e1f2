"""Lightning's resumes beyond the matrix: other moments, limits, samplers, streams and versions."""

import contextlib
import functools
import logging
import random
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import datasets
import lightning
import torch
from common import notices
from resumers import (
    BATCHES,
    CHECKPOINTS,
    EPOCHS,
    QUIET,
    SIZE,
    Module,
    Rows,
    Saver,
    stream,
    with_draw,
    with_lightning,
)
from torch.utils.data import DataLoader as TorchLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import potluck
from potluck import DataLoader
from potluck.integrations import frameworks
from potluck.machine import notices as said_once
from tests.support.files import ROOT
from tests.support.heap import make_forks_cheap
from tests.support.programs import serve_checks

LENGTH = BATCHES * SIZE
RELEASED = ROOT / "tests" / "integrations" / "checkpoints-v1"


def new_folder():
    return Path(tempfile.mkdtemp(dir=sys.argv[1]))


def shuffled(cls, length=LENGTH, size=SIZE, **options):
    return cls(Rows(length), size, True, **options)


def resumed(build, folder, name, **options):
    """The batches, and what Potluck has said."""
    said_once._said.clear()
    with notices() as said:
        return with_lightning(build, folder, name, **options), said


def assert_exact(build, names=CHECKPOINTS, **options):
    build, folder = functools.partial(build, DataLoader), new_folder()
    whole = with_lightning(build, folder, **options)
    for name in names:
        assert resumed(build, folder, name, **options) == (whole[CHECKPOINTS[name] :], []), name


def assert_as_torch(build, why, name="middle", rebuild=None, **options):
    runs = []
    for cls in (TorchLoader, DataLoader):
        with_lightning(functools.partial(build, cls), folder := new_folder(), **options)
        runs.append(resumed(functools.partial(rebuild or build, cls), folder, name, **options))
    (theirs, _), (ours, said) = runs
    assert [ids for ids, _ in ours] == [ids for ids, _ in theirs]
    assert len(said) == 1
    assert why in said[0], said


class Epochs(torch.utils.data.Sampler):
    """It shuffles by the number that `set_epoch` gives it, and keeps that under a name of its own."""

    number = 0

    def set_epoch(self, number):
        self.number = number

    def __len__(self):
        return LENGTH

    def __iter__(self):
        return iter(random.Random(self.number).sample(range(LENGTH), LENGTH))


class Plain(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (with_draw({"id": index}) for index in range(LENGTH))


class Sticky(torch.utils.data.IterableDataset):
    """Like Hugging Face's streams, it starts every pass from the state that it was given."""

    start = given = 0

    def __iter__(self):
        for given in range(self.start + 1, LENGTH + 1):
            self.given = given
            yield with_draw({"id": self.given})

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class Sized(Sticky):
    def __len__(self):
        return LENGTH


def by_epochs(cls, workers=1):
    return cls(Rows(), SIZE, sampler=Epochs(), num_workers=workers)


def check_under_max_steps():
    for build in (by_epochs, shuffled, lambda cls: cls(stream(), SIZE)):
        assert_exact(build, max_epochs=-1, max_steps=EPOCHS * BATCHES)
    assert_exact(shuffled, ["between"], max_steps=100)


def check_checkpoints_after_a_validation():
    class Validating(Module):
        def validation_step(self, _):
            pass

    class AfterValidation(Saver):
        on_train_batch_end = on_train_epoch_end = lambda *_: None

        def on_validation_end(self, trainer, module):
            Saver.on_train_batch_end(self, trainer)

    options = {"module": Validating, "saver": AfterValidation, "validation": [0], "val_check_interval": 2}
    for build in (by_epochs, shuffled, lambda cls: cls(stream(), SIZE)):
        assert_exact(build, ["middle", "last"], **options)


def check_a_schedule_that_asks_for_the_number_of_steps():
    class Scheduled(Module):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == EPOCHS * BATCHES
            return super().configure_optimizers()

    assert_exact(shuffled, module=Scheduled)


def check_limited_epochs_and_peeks():
    class Peeking(Module):
        def on_train_batch_start(self, *_):
            next(iter(self.trainer.train_dataloader))

    assert_exact(lambda cls: shuffled(cls, 2 * LENGTH), limit_train_batches=BATCHES)
    assert_exact(shuffled, module=Peeking)


def check_a_resumed_run_can_be_resumed():
    for build in (lambda: shuffled(DataLoader), lambda: DataLoader(stream(), SIZE)):
        whole = with_lightning(build, folder := new_folder())
        for earlier, steps in (("first", 3), ("middle", 7), ("last", 10)):
            trainer = lightning.Trainer(max_steps=steps, enable_checkpointing=False, **QUIET)
            trainer.fit(Module(), build(), ckpt_path=folder / earlier)
            trainer.save_checkpoint(folder / "again")
            assert resumed(build, folder, "again", max_epochs=-1, max_steps=12) == (whole[steps:], []), steps


def check_loaders_that_are_reloaded():
    class Reloading(Module):
        def train_dataloader(self):
            return shuffled(DataLoader, num_workers=1)

    assert_exact(lambda _: None, module=Reloading, reload_dataloaders_every_n_epochs=1)
    assert_as_torch(lambda cls: cls(Sized(), SIZE), "reloads", "last", reload_dataloaders_every_n_epochs=1)


def check_samplers_with_a_state_inside_lightnings_wrapper():
    class Resumable(Epochs):
        """It goes on from a loaded state once."""

        given = start = 0

        def __iter__(self):
            self.given, self.start = self.start, 0
            for index in list(super().__iter__())[self.given :]:
                self.given += 1
                yield index

        def state_dict(self):
            return {"given": self.given}

        def load_state_dict(self, state):
            self.start = state["given"]

    class Refusing(Resumable):
        def load_state_dict(self, state):
            raise KeyError("given")

    def seeded():
        return torch.utils.data.RandomSampler(Rows(), generator=torch.Generator().manual_seed(1))

    wrapper = lightning.fabric.utilities.distributed.DistributedSamplerWrapper
    for sampler in (Resumable, lambda: wrapper(Resumable(), 1, 0), lambda: wrapper(seeded(), 1, 0)):
        assert_exact(lambda cls, sampler=sampler: cls(Rows(), SIZE, sampler=sampler()))
    assert_as_torch(lambda cls: cls(Rows(), SIZE, sampler=Refusing()), "can't be used")


def check_a_run_that_stopped_in_mid_epoch():
    build, folder = functools.partial(shuffled, DataLoader), new_folder()

    class AtTheEnd(Saver):
        def on_train_epoch_end(self, trainer, _):
            trainer.save_checkpoint(self.folder / "end")

    whole = with_lightning(build, new_folder())
    with_lightning(build, folder, saver=AtTheEnd, max_steps=6)
    assert resumed(build, folder, "end", max_steps=12) == (whole[6:], [])
    assert len(resumed(build, folder, "end")[0]) == BATCHES  # Lightning counts that epoch as done.


def check_streams_with_a_state_of_their_own():
    for dataset in (Sticky, Sized):
        assert_exact(lambda cls, dataset=dataset: cls(dataset(), SIZE))
    assert_exact(lambda cls: cls(Sticky(), SIZE, num_workers=1, persistent_workers=True), ["middle", "last"])


def check_a_hugging_face_stream_gets_its_epoch_back():
    class Reshuffling(Module):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch + 1)

    assert_exact(lambda cls: cls(stream(), SIZE), ["first", "middle"], module=Reshuffling)


class Mosaic(Plain):
    def state_dict(self, num_samples, from_beginning):
        raise AssertionError

    load_state_dict = state_dict


def check_streams_that_would_lose_or_replay_samples():
    assert_as_torch(lambda cls: cls(Plain(), SIZE), "read again")
    assert_as_torch(lambda cls: cls(Mosaic(), SIZE, num_workers=1), "read again")
    assert_as_torch(lambda cls: cls(stream().shuffle(seed=0, buffer_size=4), SIZE), "shuffle buffer")


def check_states_that_no_longer_fit():
    class Changed(Sticky):
        def load_state_dict(self, state):
            raise KeyError("shard")

    class Unseeded(Epochs):
        def __init__(self):
            self.random = random.Random(0)

        def __iter__(self):
            return iter(self.random.sample(range(LENGTH), LENGTH))

    def other_rows(cls):
        parts = [datasets.Dataset.from_dict({"id": [n] * 4}).to_iterable_dataset() for n in range(2)]
        return cls(datasets.interleave_datasets(parts).map(with_draw), SIZE)

    assert_as_torch(shuffled, "batches: 4 in the state, 8 here", rebuild=lambda cls: shuffled(cls, size=1))
    assert_as_torch(shuffled, "dataset length: 8 in the state, 7 here", rebuild=lambda cls: shuffled(cls, 7))
    assert_as_torch(lambda cls: cls(Rows(), SIZE, sampler=Unseeded()), "another order")
    assert_as_torch(lambda cls: cls(Sticky(), SIZE), "refuses", rebuild=lambda cls: cls(Changed(), SIZE))
    assert_as_torch(lambda cls: cls(stream(), SIZE), "refuses", rebuild=other_rows)
    assert_as_torch(
        lambda cls: cls(stream(), SIZE), "workers", rebuild=lambda cls: cls(stream(), SIZE, num_workers=1)
    )


def check_states_that_cannot_be_saved_or_loaded():
    class Unpicklable(Sticky):
        def state_dict(self):
            return {"open": lambda: None}

    class Unsafe(Sticky):
        def state_dict(self):
            return {"given": self.given, "folder": Path()}

    for dataset in (Unpicklable, Unsafe):
        assert_as_torch(lambda cls, dataset=dataset: cls(dataset(), SIZE), "can't be used")


def check_a_checkpoint_during_a_step():
    class Early(Saver):
        def on_train_batch_start(self, trainer, *_):
            Saver.on_train_batch_end(self, trainer)

        def on_train_batch_end(self, *_):
            pass

    assert_as_torch(shuffled, "during a step", saver=Early)


def check_a_dataset_that_is_its_own_state_stays_out_of_the_checkpoint():
    class Table(Rows, torch.nn.Module):
        def __init__(self):
            torch.nn.Module.__init__(self)
            self.length = LENGTH
            self.register_buffer("rows", torch.rand(1 << 20))

    with_lightning(lambda: DataLoader(Table(), SIZE), folder := new_folder())
    assert (folder / "middle").stat().st_size < 1 << 20


def check_a_subclass_that_adds_to_the_state():
    class Counting(DataLoader):
        loaded = []  # noqa: RUF012

        def state_dict(self):
            return {"loader": super().state_dict(), "extra": 7}

        def load_state_dict(self, state):
            super().load_state_dict(state["loader"])
            self.loaded.append(state["extra"])

    assert_exact(lambda _: shuffled(Counting), ["middle", "last"])
    assert Counting.loaded == [7, 7]


def check_a_stream_that_ends_before_its_limit():
    class AtTheStart(Saver):
        def on_train_epoch_start(self, trainer, _):
            trainer.save_checkpoint(self.folder / f"start-{trainer.current_epoch}")

    def build(cls):
        return cls(stream(), SIZE)

    assert_exact(build, limit_train_batches=10)
    assert_as_torch(build, "between two epochs", "start-1", saver=AtTheStart, limit_train_batches=10)


def check_a_checkpoint_after_an_exception_in_the_dataset():
    class Failing(Rows):
        def __getitem__(self, index):
            if index == 5:
                raise OSError
            return super().__getitem__(index)

    class OnException(Saver):
        def on_exception(self, trainer, *_):
            trainer.save_checkpoint(self.folder / "failed")

    runs = []
    for cls in (TorchLoader, DataLoader):
        folder = new_folder()
        with contextlib.suppress(OSError):
            with_lightning(functools.partial(cls, Failing(), SIZE), folder, saver=OnException)
        runs.append(resumed(functools.partial(cls, Rows(), SIZE), folder, "failed"))
    (theirs, _), (ours, [said]) = runs
    assert ours == theirs
    assert "being loaded" in said


class Summing(Module):
    def training_step(self, batch):
        return super().training_step({key: torch.cat([part[key] for part in batch]) for key in batch[0]})


def check_combined_streams():
    def shortest(*loaders):
        return lightning.pytorch.utilities.CombinedLoader(list(loaders), "min_size")

    # The shorter one is in its second pass at the checkpoint, and must not be read to its end again.
    assert_exact(lambda cls: [cls(stream(16), SIZE), cls(stream(10), SIZE)], ["middle"], module=Summing)
    for build, why in (
        (lambda cls: shortest(cls(Plain(), SIZE), cls(Sticky(), SIZE)), "read again"),
        (lambda cls: shortest(TorchLoader(Plain(), SIZE), cls(Sticky(), SIZE)), "combined"),
        (lambda cls: [shuffled(cls)] * 2, "twice"),
    ):
        assert_as_torch(build, why, module=Summing)


def check_several_loaders():
    assert_exact(lambda cls: [shuffled(cls), shuffled(cls, 6)], module=Summing)

    def beside_torchdata(cls):
        return [cls(Rows(), SIZE), StatefulDataLoader(Rows(), SIZE)]

    with_lightning(lambda: beside_torchdata(DataLoader), folder := new_folder(), module=Summing)
    for cls, first in ((DataLoader, [4, 5, 4, 5]), (TorchLoader, [0, 1, 4, 5])):
        batches, _ = resumed(functools.partial(beside_torchdata, cls), folder, "middle", module=Summing)
        assert batches[0][0] == first


def assert_released_checkpoints_resume(cls):
    """Release 0.1.0 wrote them, with `potluck.DataLoader` and under `potluck run`."""
    for kind, workers in (("explicit", 1), ("run", 0)):
        build = functools.partial(shuffled, cls, num_workers=workers)
        whole = with_lightning(build, new_folder())
        for name in ("middle", "last"):
            found = resumed(build, RELEASED, f"{kind}-{name}.ckpt")
            assert found == (whole[CHECKPOINTS[name] :], []), (kind, name)


def check_released_checkpoints():
    assert_released_checkpoints_resume(DataLoader)
    assert len(resumed(lambda: shuffled(TorchLoader), RELEASED, "run-middle.ckpt")[0]) == 6


def check_a_lightning_with_other_private_names():
    loop = lightning.pytorch.loops.fit_loop
    with mock.patch.object(loop, "_FitLoop", type("Renamed", (), {})), notices() as said:
        frameworks.patch_states(lightning.pytorch)
    assert "lightning saves and loads a loader's state by its own code" in said[0]
    with mock.patch.object(lightning.pytorch.loops.progress._ProcessedTracker, "__repr__", None):
        with_lightning(lambda: shuffled(DataLoader), folder := new_folder())
    assert len(resumed(lambda: shuffled(DataLoader), folder, "middle")[0]) == 6


def check_an_accelerate_with_other_private_names():
    module = types.ModuleType("accelerate.data_loader")
    module.DataLoaderAdapter = type("DataLoaderAdapter", (), {})
    with notices() as said:
        frameworks.patch_rebuilders(module)
        frameworks.patch_states(module)
    assert len(said) == 2
    assert all("doesn't know this version" in line for line in said)
    assert "__init__" not in vars(module.DataLoaderAdapter)


def assert_ignite_rebuilds(base):
    from ignite.engine.deterministic import ReproducibleBatchSampler, update_dataloader

    class Narrow(base):
        """It takes torch's arguments and no others."""

        def __init__(self, dataset, **options):
            assert not {"share", "on_error", "device", "cluster"} & options.keys()
            super().__init__(dataset, **options)

    class Fixed(DataLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, on_error="skip", **options)

    loaders = [cls(range(4), batch_size=2) for cls in (base, Narrow, Fixed)]
    for loader in loaders:
        loader.share = "none"
        rebuilt = update_dataloader(loader, ReproducibleBatchSampler(loader.batch_sampler))
        assert [batch.tolist() for batch in rebuilt] == [[0, 1], [2, 3]]
        assert (type(rebuilt), rebuilt.share, rebuilt.on_error) == (type(loader), "none", loader.on_error)
        assert loader.stats().samples == 4


def check_ignite():
    assert_ignite_rebuilds(DataLoader)


def check_adopted_loaders():
    """Last, since `install()` can't be undone."""
    potluck.install()
    assert_released_checkpoints_resume(TorchLoader)
    assert_ignite_rebuilds(TorchLoader)

    class Untouchable(Rows):
        def state_dict(self):
            calls.append(None)

        def load_state_dict(self, state):
            calls.append(state)

    class Stateful:
        def state_dict(self):
            return {"own": 1}

        def load_state_dict(self, state):
            calls.append(state)

    class Mixed(TorchLoader, Stateful):
        pass

    calls = []
    prepared = accelerate.Accelerator(cpu=True).prepare(TorchLoader(Untouchable(), SIZE))
    assert len(list(prepared)) == BATCHES
    with_lightning(lambda: TorchLoader(Untouchable(), SIZE), folder := new_folder())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with_lightning(lambda: TorchLoader(Untouchable(), SIZE), folder, "middle")
    assert any("not resumable" in str(warning.message) for warning in caught)
    assert not calls
    with_lightning(lambda: Mixed(Rows(), SIZE), folder)
    with_lightning(lambda: Mixed(Rows(), SIZE), folder, "middle")
    assert calls == [{"own": 1}]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    make_forks_cheap()
    serve_checks(lambda name: globals()[f"check_{name}"]())
