"""Training runs that can be resumed, one for each framework.

Each takes a function that builds the loader, a folder, and the name of the checkpoint to resume from. Without
one it writes them all. It returns the batches that it trained on, each as its indices and its draws.
"""

import accelerate
import datasets
import lightning
import torch
import torch.distributed as dist
import transformers
from datasets.distributed import split_dataset_by_node

from tests.support.parity import seed_everything

EPOCHS, BATCHES, SIZE = 3, 4, 2
# By name, the steps before a checkpoint. "between" is written once the loop over the second epoch has ended.
CHECKPOINTS = {"first": 1, "middle": 6, "last": 8, "between": 8}
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def rank_and_ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def with_draw(row):
    return {"id": row["id"], "draw": torch.randint(1000, ())}


class Rows(torch.utils.data.Dataset):
    def __init__(self, length=BATCHES * SIZE):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return with_draw({"id": index})


def stream(length=BATCHES * SIZE, is_split=False):
    rank, ranks = rank_and_ranks()
    rows = datasets.Dataset.from_dict({"id": range(length)}).to_iterable_dataset(2 * ranks).map(with_draw)
    return split_dataset_by_node(rows, rank, ranks) if is_split else rows


def seen(batch):
    return batch["id"].tolist(), batch["draw"].tolist()


def names_at(step):
    return [name for name, steps in CHECKPOINTS.items() if steps == step and name != "between"]


def first_epoch(name):
    return 0 if name is None else (CHECKPOINTS[name] - (name != "between")) // BATCHES


def loop(loader, name, set_epoch, save):
    batches, step = [], CHECKPOINTS.get(name, 0)
    for epoch in range(first_epoch(name), EPOCHS):
        for batch in set_epoch(epoch) or loader:
            batches.append(seen(batch))
            step += 1
            for due in () if name else names_at(step):
                save(due)
        if not name and step == CHECKPOINTS["between"]:
            save("between")
    return batches


def plain(build, folder, name=None):
    rank, _ = rank_and_ranks()
    seed_everything(bool(name))
    loader = build()
    if name:
        loader.load_state_dict(torch.load(folder / f"{name}-{rank}", weights_only=True))

    def set_epoch(epoch):
        for owner in (loader.sampler, loader.dataset):
            getattr(owner, "set_epoch", int)(epoch)

    def save(due):
        torch.save(getattr(loader, "state_dict", dict)(), folder / f"{due}-{rank}")

    return loop(loader, name, set_epoch, save)


def with_accelerate(build, folder, name=None):
    """As accelerate's manual has it, with `skip_first_batches`."""
    seed_everything(0)
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(build())
    if name:
        accelerator.load_state(folder / name)

    def set_epoch(epoch):
        loader.set_epoch(epoch)
        if name and epoch == first_epoch(name):
            done = CHECKPOINTS[name] - epoch * BATCHES
            return iter(accelerator.skip_first_batches(loader, done) if done < BATCHES else ())
        return None

    return loop(loader, name, set_epoch, lambda due: accelerator.save_state(folder / due))


def with_accelerate_and_states(build, folder, name=None):
    """With the loader's own state, and accelerate's own count of the epochs."""
    rank, _ = rank_and_ranks()
    seed_everything(bool(name))
    loader = accelerate.Accelerator(cpu=True).prepare(build())
    if name:
        loader.load_state_dict(torch.load(folder / f"{name}-{rank}", weights_only=True))

    def save(due):
        if due in ("last", "between"):
            torch.save(loader.state_dict(), folder / f"{due}-{rank}")

    return loop(loader, name, lambda _: None, save)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.batches.append(seen(batch))
        return self.weight.sum() * torch.rand(())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Saver(lightning.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *_):
        for name in names_at(trainer.global_step):
            trainer.save_checkpoint(self.folder / name)

    def on_train_epoch_end(self, trainer, _):
        if trainer.global_step == CHECKPOINTS["between"]:
            trainer.save_checkpoint(self.folder / "between")


def with_lightning(build, folder, name=None, module=Module, saver=Saver, validation=None, **options):
    seed_everything(bool(name))
    if (ranks := rank_and_ranks()[1]) > 1:
        options |= {"strategy": "ddp", "devices": ranks}
    options = {"max_epochs": EPOCHS, "enable_checkpointing": False, **QUIET, **options}
    trainer = lightning.Trainer(callbacks=[] if name else [saver(folder)], **options)
    trainer.fit(model := module(), build(), validation, ckpt_path=name and folder / name)
    return model.batches


def with_trainer(build, folder, name=None):
    """Hugging Face's. It builds its own loader, with the dataset and the workers of this one."""

    class Model(torch.nn.Linear):
        def forward(self, **batch):
            batches.append(seen(batch))
            return {"loss": self.weight.sum()}

    class Saving(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = not name and bool(names_at(state.global_step))

        def on_epoch_end(self, args, state, control, **_):
            control.should_save = not name and state.global_step == CHECKPOINTS["between"]
            if control.should_save:
                args.output_dir = str(folder / "between")

    batches, loader = [], build()
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=SIZE,
        max_steps=EPOCHS * BATCHES,
        dataloader_num_workers=loader.num_workers,
        dataloader_persistent_workers=loader.persistent_workers,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(Model(1, 1), arguments, loader.collate_fn, loader.dataset)
    trainer.add_callback(Saving())
    trainer.remove_callback(transformers.PrinterCallback)
    path = name and folder / ("between" if name == "between" else "") / f"checkpoint-{CHECKPOINTS[name]}"
    trainer.train(resume_from_checkpoint=name and str(path))
    trainer.accelerator.wait_for_everyone()
    return batches
