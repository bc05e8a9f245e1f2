"""What to do about each kind of limit, and what the model expects of it. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from potluck.machine.sizes import format_size
from potluck.protocol.profile import Profile
from potluck.report.formatting import amount
from potluck.report.model import Model, Part

LEAST_GAIN = 1.1

_WORKERS_PER_CPU, _MOST_WORKERS = 8, 256
_TOLERANCE = 0.08
_POOL_MARGIN, _MOST_OF_FREE = 1.2, 0.9
_LARGE_IMAGE = 2_000_000  # Decoded bytes. Half of its sides still leaves more than the usual crops take.
_LARGER_BATCH = 4
_MOST_PREFETCH = 16


@dataclass(frozen=True)
class Remedy:
    """One piece of advice, with the gain that the model expects of it."""

    kind: str
    action: str
    gain: float  # In samples a second, over the same epochs.
    setting: int = 0  # The number that the action names, if any.
    is_bound: bool = False  # Whether the gain is only the most that it could be.

    @property
    def expected_gain(self) -> str:
        return f"{'up to' if self.is_bound else 'about'} {self.gain:,.{1 if self.gain < 10 else 0}f}×"


def for_training(model: Model) -> Iterator[Remedy]:
    faster = replace(model, step_s=model.step_s / 2, trainer_cpu_s=model.trainer_cpu_s / 2)
    action = "Make the training step twice as fast, as mixed precision or torch.compile may."
    yield Remedy("faster training", action, model.gain(faster))


def for_start(profile: Profile, model: Model) -> Iterator[Remedy]:
    if not profile.is_persistent and (model.epochs > 1 or profile.stretch.first_epoch > 1):
        gain = model.gain(replace(model, launch_s=0.0))
        yield Remedy("persistent", "Keep the workers between epochs, with persistent_workers=True.", gain)


def for_uneven(profile: Profile, model: Model) -> Iterator[Remedy]:
    gain = model.gain(replace(model, slowdown=1.0))
    batch_s = (model.cpu_s + model.blocked_s) * model.samples / model.batches
    depth = min(max(math.ceil(2 * profile.slowest[0].seconds / batch_s), 2), _MOST_PREFETCH)
    if not profile.is_tuned and depth > profile.prefetch_factor:
        action = f"Let workers run further ahead, with prefetch_factor={depth}."
        yield Remedy("prefetch", action, gain, depth, is_bound=True)
    yield Remedy("in_order", "Take batches as they come, with in_order=False.", gain, is_bound=True)


def for_handover(model: Model) -> Iterator[Remedy]:
    action = "Make the batches in the trainer, with num_workers=0."
    yield Remedy("no workers", action, model.gain(replace(model, workers=0)))
    larger = replace(model, slowdown=max(model.slowdown / _LARGER_BATCH, 1.0))
    action = f"Make the batches {_LARGER_BATCH} times as large, and of a few tensors, not many objects."
    yield Remedy("batch", action, model.gain(larger), is_bound=True)


def for_part(profile: Profile, model: Model, part: Part, parts: list[Part]) -> Iterator[Remedy]:
    """Yield the remedies for the part of a sample's time that is the limit. Changed settings come first."""
    more_workers = list(_more_workers(profile, model, part))
    if part.kind == "storage":
        s = profile.stretch
        if 2 * s.unforeseen > s.samples and (learning := list(_learning_paths(profile, model, part))):
            more_workers = learning
        elif 2 * s.reads_queued > s.read_ahead:
            more_workers = []
    yield from more_workers
    gone, halved = model.gain(model.sped_up(part, math.inf)), model.gain(model.sped_up(part, 2))
    if part.kind == "storage":
        yield Remedy("local", "Copy the data to a local disk that is fast enough not to be waited for.", gone)
    elif part.kind == "decoding":
        yield from _larger_pool(profile, gone)
        yield from _smaller_files(model, part, parts)
    elif part.kind == "step":
        ways = "do it once beforehand, or on the GPU"
        if part.step and part.step.role == "library":
            ways += ", or mark it with potluck.shared if it draws nothing"
        action = f"Take {part.name} out of the loader: {ways}."
        yield Remedy("no step", action, model.gain(_without(model, part, parts)))
        yield Remedy("faster step", f"Or make {part.name} twice as fast.", halved)
    else:
        action = "Make __getitem__ and collate_fn twice as fast, perhaps with potluck.shared."
        yield Remedy("faster dataset", action, halved)
    if part.cpu_s > part.blocked_s and model.workers and not more_workers:
        doubled = _with_best_workers(profile, replace(model, cpus=2 * model.cpus), 2 * profile.cpus)
        best_s = _with_best_workers(profile, model).seconds
        if not profile.is_stream and doubled.seconds < (1 - _TOLERANCE) * best_s:
            workers = "" if profile.is_tuned else f", with num_workers={doubled.workers:.0f}"
            action = f"Give the job twice the {amount(model.cpus)} CPUs that it can get now{workers}."
            yield Remedy("cpus", action, model.gain(doubled), int(doubled.workers))


def _without(model: Model, step: Part, parts: list[Part]) -> Model:
    """Return the model without a step. The kernels around it then fuse, so the later ones are free."""
    kernels = {part.step.node: part for part in parts if part.step and part.step.role == "kernel"}
    model, last = model.sped_up(step, math.inf), step.step
    if last and last.parent in kernels:
        for part in kernels.values():
            if part.step and part.step.parent == last.node and "Resize" not in part.name:
                model, last = model.sped_up(part, math.inf), part.step
    return model


def _with_best_workers(profile: Profile, model: Model, cpus: float = 0.0) -> Model:
    """Return the model with the best number of workers, but no more than get two batches each."""
    most = min(math.ceil(_WORKERS_PER_CPU * (cpus or profile.cpus)), _MOST_WORKERS)
    return model.best_workers(max(min(most, profile.epoch_batches // 2 or most), 1), _TOLERANCE)


def _more_workers(profile: Profile, model: Model, part: Part) -> Iterator[Remedy]:
    best = _with_best_workers(profile, model)
    if profile.is_tuned or best.workers <= model.workers or model.gain(best) < LEAST_GAIN:
        return
    action = f"Raise num_workers from {profile.workers} to {best.workers:.0f}"
    if profile.is_stream:
        action += ", if the IterableDataset divides its data among workers."
    elif part.kind == "storage":
        action += ', or use "auto". This assumes that the storage can serve so many reads at once.'
    else:
        action += ', or use "auto".'
    yield Remedy("workers", action, model.gain(best), int(best.workers))


def _learning_paths(profile: Profile, model: Model, part: Part) -> Iterator[Remedy]:
    """Yield what lets files be read ahead, where they are known only once they have been opened."""
    gain = model.gain(model.sped_up(part, math.inf))
    if not profile.is_pooled:
        action = 'Let a pool remember which files to read ahead for each index, with share="exact".'
        yield Remedy("read ahead", action, gain, is_bound=True)
    elif profile.stretch.epochs == profile.stretch.first_epoch == 1:
        action = "Change nothing: later epochs read ahead the files that each index has opened in this one."
        yield Remedy("read ahead", action, gain, is_bound=True)


def _larger_pool(profile: Profile, gain: float) -> Iterator[Remedy]:
    kept = [step for step in profile.steps if step.shared] or [s for s in profile.steps if s.role == "decode"]
    needed = _POOL_MARGIN * profile.length * sum(step.size for step in kept)
    if not 0 < needed < _MOST_OF_FREE * profile.free_memory:
        return
    unit = 10 ** max(math.floor(math.log10(needed)) - 1, 6)
    size = math.ceil(needed / unit) * unit
    setting = f"POTLUCK_MEMORY={format_size(size).replace(' ', '')}"
    if profile.share == "none":
        setting = f'share="exact" and {setting}'
    if profile.stretch.first_epoch > 1:
        yield Remedy("pool", f"Keep every decoded file in the pool, with {setting}.", gain, size)
    else:
        action = f"Later epochs need no decoding if the pool holds every file, as with {setting} or more."
        yield Remedy("pool", action, gain, size)


def _smaller_files(model: Model, decode: Part, parts: list[Part]) -> Iterator[Remedy]:
    if decode.step is None or decode.step.node != b"decode".hex() or decode.step.size < _LARGE_IMAGE:
        return
    smaller = model.sped_up(decode, 4)
    for part in parts:  # A resize reads a quarter as much, and writes the same.
        if part.step and part.step.parent == decode.step.node and "Resize" in part.name:
            smaller = smaller.sped_up(part, 3)
    size = format_size(decode.step.size)
    action = f"Store the images at half their width and height. Each decodes to {size} now."
    yield Remedy("smaller", action, model.gain(smaller))
