"""Each framework with torch's loader and with Potluck's: as the user gives it, and after `install()`."""

import functools
import runpy
import sys
from unittest import mock

import accelerate  # Before Potluck, and Lightning after it: either order must do.
import pytest
import torch
from common import assert_equal, epochs, images, notices, seed
from torch.utils.data import DataLoader as TorchLoader

import potluck
from potluck import DataLoader
from potluck.client import control
from potluck.client.home import Home
from potluck.loader.config.options import is_tuned
from tests.support.files import ROOT
from tests.support.processes import wait_until
from tests.support.programs import serve_checks

OPTIONS = {"batch_size": 5, "shuffle": True, "num_workers": 1}
OURS = {"num_workers": "auto", "share": "order", "on_error": "skip", "device": "cpu"}


class Open(DataLoader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)


def assert_options(loader):
    assert isinstance(loader, DataLoader)
    assert is_tuned(loader)
    assert (loader.share, loader.on_error, str(loader.device)) == ("order", "skip", "cpu")


def lightning_batches(make_loader, stage="fit"):
    """With a sampler for one rank, so that Lightning rebuilds the loader as it does for many."""
    import lightning

    class OneRank(lightning.pytorch.strategies.SingleDeviceStrategy):
        is_distributed = True

    class Trainer(lightning.Trainer):
        distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}  # noqa: RUF012

    class Recorder(lightning.LightningModule):
        def train_dataloader(self):
            return make_loader()

        predict_dataloader = train_dataloader

        def training_step(self, batch):
            batches.append(batch)

        predict_step = training_step

        def configure_optimizers(self):
            return None

    batches = []
    lightning.seed_everything(0, workers=True)
    trainer = Trainer(strategy=OneRank(), accelerator="cpu", max_epochs=2, barebones=True)
    getattr(trainer, stage)(Recorder())
    used = trainer.train_dataloader if stage == "fit" else trainer.predict_dataloaders
    assert stage != "fit" or type(used.sampler) is torch.utils.data.DistributedSampler
    return batches, used


def fabric_loader(loader):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu")
    fabric._requires_distributed_sampler = lambda _: True
    fabric.strategy.distributed_sampler_kwargs = {"num_replicas": 2, "rank": 1}
    return fabric.setup_dataloaders(loader)


def check_lightnings_trainer():
    for stage in ("fit", "predict"):
        plain, loader = TorchLoader(images(), **OPTIONS), DataLoader(images(), **OPTIONS)
        batches, used = lightning_batches(lambda one=loader: one, stage)
        assert_equal(batches, lightning_batches(lambda one=plain: one, stage)[0])
        assert used is not loader
        assert loader.stats().reused >= 24
    outside = Open(images(), 5, **OURS)
    for make_loader in (lambda: outside, lambda: DataLoader(images(), 5, **OURS)):
        assert_options(lightning_batches(make_loader)[1])


def check_the_lightning_example():
    script = str(ROOT / "examples" / "with_lightning.py")
    with mock.patch.multiple(sys, argv=[script], path=[str(ROOT / "examples"), *sys.path]):
        assert runpy.run_path(script, run_name="__main__")["loader"].stats().reused


def check_fabric():
    loader = DataLoader(images(), **OPTIONS)
    assert_equal(epochs(fabric_loader(loader)), epochs(fabric_loader(TorchLoader(images(), **OPTIONS))))
    assert loader.stats().samples == 24
    assert loader.stats().reused
    for cls in (DataLoader, Open):
        assert_options(fabric_loader(cls(images(), **OURS))._dataloader)


def check_accelerate():
    accelerator, loader = accelerate.Accelerator(cpu=True), DataLoader(images(), **OPTIONS)
    ours, theirs = accelerator.prepare(loader, TorchLoader(images(), **OPTIONS))
    assert type(theirs.base_dataloader) is TorchLoader
    assert_equal(epochs(ours), epochs(theirs))
    assert_equal(*(epochs(accelerate.skip_first_batches(one, 2)) for one in (ours, theirs)))
    assert loader.stats().reused >= 48
    prepared = accelerator.prepare(DataLoader(images(), 5, **OURS))
    assert_options(prepared.base_dataloader)
    assert_options(accelerator.skip_first_batches(prepared, 1).base_dataloader)
    assert len(list(prepared)) == 5


def check_accelerate_takes_a_state_only_when_asked():
    def prepared():
        return accelerate.Accelerator(cpu=True).prepare(DataLoader(images(), **OPTIONS))

    first, second = prepared(), prepared()
    with mock.patch.object(DataLoader, "state_dict", side_effect=AssertionError):
        epochs(first, 1)
    state, expected = first.state_dict(), list(first)
    second.load_state_dict(state)
    assert_equal(list(second), expected)
    next(iter(first))
    with pytest.raises(RuntimeError, match="skip_first_batches"):
        first.state_dict()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(images()[index] for index in range(24))


def check_accelerates_shards_and_streams():
    prepare = accelerate.data_loader.prepare_data_loader
    for dataset, options in ((images(), {"num_processes": 2}), (Stream(), {"put_on_device": True})):
        loaders = [cls(dataset, 5, num_workers=1) for cls in (DataLoader, TorchLoader)]
        assert_equal(*(epochs(prepare(one, torch.device("cpu"), **options)) for one in loaders))
        assert loaders[0].stats().reused


def check_accelerates_stateful_loader_is_named():
    with notices() as said:
        accelerate.data_loader.prepare_data_loader(DataLoader(range(4)), use_stateful_dataloader=True)
    assert "StatefulDataLoader runs without Potluck" in said[0]


def pixels(transform, rows):
    return {"pixels": [transform(image.convert("RGB")) for image in rows["image"]]}


def column():
    import datasets

    folder = images()
    table = datasets.Dataset.from_dict({"image": [path for path, _ in folder.samples]})
    transform = functools.partial(pixels, folder.transform)
    return table.cast_column("image", datasets.Image()).with_transform(transform)


def through_datasets():
    return epochs(TorchLoader(column(), **OPTIONS))


def through_the_hugging_face_trainer():
    import transformers

    class Recorder(torch.nn.Linear):
        def forward(self, pixels):
            batches.append(pixels)
            return {"loss": super().forward(pixels).sum()}

    batches = []
    arguments = transformers.TrainingArguments(
        sys.argv[2],
        per_device_train_batch_size=5,
        num_train_epochs=2,
        dataloader_num_workers=1,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(Recorder(16, 1), arguments, train_dataset=column()).train()
    return batches


def through_timm():
    from timm.data import ImageDataset, create_loader

    batches = []
    for training in (True, False):
        seed()
        options = {"is_training": training, "use_multi_epochs_loader": training, "num_workers": 1}
        loader = create_loader(
            ImageDataset(sys.argv[1]), (3, 16, 16), 5, device=torch.device("cpu"), **options
        )
        batches += epochs(loader)
    return batches


def through_lightning():
    return lightning_batches(lambda: TorchLoader(images(), **OPTIONS))[0]


def through_accelerate():
    return epochs(accelerate.Accelerator(cpu=True).prepare(TorchLoader(images(), **OPTIONS)))


@functools.cache
def torchs_batches():
    """All are taken at once, since `install()` can't be undone."""
    return {run: run() for name, run in globals().items() if name.startswith("through_")}


def assert_same_after_install(run):
    def reused():
        status = control.status(Home.from_environment())
        return status.reused if status else 0

    expected = torchs_batches()[run]
    potluck.install()
    before = reused()
    assert_equal(run(), expected)
    wait_until(lambda: reused() >= before + 24, f"{run.__name__} has reused decodes")


def check_datasets_after_install():
    assert_same_after_install(through_datasets)


def check_the_hugging_face_trainer_after_install():
    assert_same_after_install(through_the_hugging_face_trainer)


def check_timm_after_install():
    assert_same_after_install(through_timm)


def check_lightning_after_install():
    assert_same_after_install(through_lightning)


def check_accelerate_after_install():
    assert_same_after_install(through_accelerate)


if __name__ == "__main__":
    serve_checks(lambda name: globals()[f"check_{name}"]())
