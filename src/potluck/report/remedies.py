"""What to do about each kind of limit, and what the model expects of it. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from potluck.machine.sizes import format_size
from potluck.protocol.profile import Cost, Profile
from potluck.report.formatting import counted
from potluck.report.model import Model

LEAST_GAIN = 1.1

_WORKERS_PER_CPU, _MOST_WORKERS = 8, 256
_TOLERANCE = 0.08
_POOL_MARGIN, _MOST_OF_FREE = 1.2, 0.9
_LARGE_IMAGE = 2_000_000  # Decoded bytes. Half of its sides still leaves more than the usual crops take.
_LARGER_BATCH = 4
_MOST_PREFETCH = 16
# A part's share may be wrong by this much of a sample's time. A gain that would then change more is unknown.
_SHARE_ERROR, _GAIN_ERROR = 0.08, 1.25
_LITTLE_WAITING = 0.2  # Of a sample's time.


@dataclass(frozen=True)
class Remedy:
    """One piece of advice, with the gain that the model expects of it."""

    kind: str
    action: str
    gain: float  # In samples a second, over the same epochs.
    setting: int = 0  # The number that the action names, if any.
    is_known: bool = True  # Whether the gain can be promised. If not, it only shows that a try is worth it.

    @property
    def expected_gain(self) -> str:
        return f"about {self.gain:,.{1 if self.gain < 10 else 0}f}×" if self.is_known else "gain unknown"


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
        yield Remedy("prefetch", action, gain, depth, is_known=False)
    if profile.is_in_order:
        yield Remedy("in_order", "Take batches as they come, with in_order=False.", gain, is_known=False)


def for_handover(model: Model) -> Iterator[Remedy]:
    action = "Make the batches in the trainer, with num_workers=0."
    yield Remedy("no workers", action, model.gain(replace(model, workers=0)), is_known=False)
    larger = replace(model, slowdown=max(model.slowdown / _LARGER_BATCH, 1.0))
    action = f"Make the batches {_LARGER_BATCH} times as large, and of a few tensors, not many objects."
    yield Remedy("batch", action, model.gain(larger), is_known=False)


def for_part(profile: Profile, model: Model, part: Cost) -> Iterator[Remedy]:
    """Yield the remedies for the part of a sample's time that is the limit. Changed settings come first."""
    more_workers = list(_more_workers(profile, model, part))
    yield from _for_storage(profile, model, part, more_workers) if part.role == "storage" else more_workers
    if part.role == "decode":
        yield from _larger_pool(profile, model, part)
        yield from _smaller_files(profile, model, part)
    elif part.role in ("library", "function", "kernel"):
        yield from _for_code(profile, model, part)
    if part.cpu_s > part.blocked_s and model.workers and not more_workers:
        doubled = _with_best_workers(profile, replace(model, cpus=2 * model.cpus), 2 * profile.cpus)
        best_s = _with_best_workers(profile, model).seconds
        if not profile.is_stream and doubled.seconds < (1 - _TOLERANCE) * best_s:
            count = max(int(doubled.workers), profile.workers)
            workers = "" if profile.is_tuned or count == profile.workers else f", with num_workers={count}"
            action = f"Give the job twice the {counted(model.cpus, 'CPU')} that it can get now{workers}."
            yield Remedy("cpus", action, model.gain(doubled), count)


def _without(model: Model, part: Cost, kind: str, action: str, is_known: bool = True) -> Remedy:
    """Return a remedy that removes a part. Its gain is unknown if so little is left that errors decide it."""
    rest = model.sped_up(part, math.inf)
    less = replace(rest, cpu_s=max(rest.cpu_s - _SHARE_ERROR * (model.cpu_s + model.blocked_s), 0.0))
    is_steady = rest.gain(less) < _GAIN_ERROR and (rest.cpu_s > 0 or rest.step_s > rest.feed_s)
    return Remedy(kind, action, model.gain(rest), is_known=is_known and is_steady)


def _for_code(profile: Profile, model: Model, part: Cost) -> Iterator[Remedy]:
    if part.blocked_s > part.cpu_s:
        yield _without(model, part, "no wait", f"Remove the wait in {part.name}, if it isn't needed.")
        return
    if part.role == "library" and part.is_fixed and all(step.role != "function" for step in profile.steps):
        action = (
            f"If {part.name} gives one result for each file, mark it and what precedes it potluck.shared."
        )
        yield _without(model, part, "shared", action, is_known=False)
    if any(step.node == part.parent and step.size == part.size > 0 for step in profile.steps):
        yield _without(model, part, "no step", f"Take {part.name} out of the loader, and do it on the GPU.")
    if part.role != "kernel":
        yield Remedy("faster step", f"Make {part.name} twice as fast.", model.gain(model.sped_up(part, 2)))


def _with_best_workers(profile: Profile, model: Model, cpus: float = 0.0) -> Model:
    """Return the model with the best number of workers, but no more than get two batches each."""
    most = min(math.ceil(_WORKERS_PER_CPU * (cpus or profile.cpus)), _MOST_WORKERS)
    return model.best_workers(max(min(most, profile.epoch_batches // 2 or most), 1), _TOLERANCE)


def _more_workers(profile: Profile, model: Model, part: Cost) -> Iterator[Remedy]:
    """Whether waits overlap, and whether a stream divides its data, can't be seen until it is tried."""
    best, wait = _with_best_workers(profile, model), part.wait if part.blocked_s > part.cpu_s else None
    if profile.is_tuned or best.workers <= profile.workers or model.gain(best) < LEAST_GAIN:
        return
    if wait == "lock" or (wait == "sleep" and profile.is_stream):  # Every worker may have that same wait.
        return
    action = f"Raise num_workers from {profile.workers} to {best.workers:.0f}"
    is_known = not profile.is_stream and model.blocked_s < _LITTLE_WAITING * (model.cpu_s + model.blocked_s)
    if profile.is_stream:
        action += ", if the IterableDataset divides its data among workers."
    else:
        action += ', or use "auto".' + ("" if is_known else " That helps as far as their waits can overlap.")
    yield Remedy("workers", action, model.gain(best), int(best.workers), is_known)


def _for_storage(profile: Profile, model: Model, part: Cost, more_workers: list[Remedy]) -> Iterator[Remedy]:
    """Files that are known only once they have been opened are read ahead after a pool has learnt them."""
    s = profile.stretch
    if 2 * s.unforeseen > s.samples and not profile.is_pooled:
        action = 'Let a pool remember which files to read ahead for each index, with share="exact".'
        yield _without(model, part, "read ahead", action, is_known=False)
    elif 2 * s.unforeseen > s.samples and s.epochs == s.first_epoch == 1:
        action = "Change nothing: later epochs read ahead the files that each index has opened in this one."
        yield _without(model, part, "read ahead", action, is_known=False)
    elif 2 * s.reads_queued <= s.read_ahead:
        yield from more_workers
    yield _without(model, part, "local", "Copy the data to a disk that is fast enough not to be waited for.")


def _larger_pool(profile: Profile, model: Model, decode: Cost) -> Iterator[Remedy]:
    if profile.stretch.decoded * 10 <= profile.stretch.reused:  # What is left is not the codec's time.
        return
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
        action = f"Keep every decoded file in the pool, with {setting}."
    else:
        action = f"Later epochs need no decoding if the pool holds every file, as with {setting} or more."
    parents, spared = {step.node: step.parent for step in profile.steps}, set()
    for node in (step.node for step in kept):  # A pooled result also spares the steps that lead to it.
        while node in parents and node not in spared:
            spared.add(node)
            node = parents[node]
    cpu_s = sum(step.cpu_s for step in profile.steps if step.node in spared and step.role == "kernel")
    spared_part = msgspec.structs.replace(decode, cpu_s=decode.cpu_s + cpu_s)
    yield replace(_without(model, spared_part, "pool", action), setting=size)


def _smaller_files(profile: Profile, model: Model, decode: Cost) -> Iterator[Remedy]:
    if decode.node != b"decode".hex() or decode.size < _LARGE_IMAGE:
        return
    smaller = model.sped_up(decode, 4)
    for step in profile.steps:  # A resize reads a quarter as much, and writes the same.
        if step.parent == decode.node and "Resize" in step.name:
            smaller = smaller.sped_up(step, 3)
    action = (
        f"Store the images at half their width and height. Each decodes to {format_size(decode.size)} now."
    )
    yield Remedy("smaller", action, model.gain(smaller))
