"""What limits a loader's job, in plain words. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from potluck.protocol.profile import MOST_LISTED, WAITS, Cost, Profile, Role
from potluck.report import remedies
from potluck.report.formatting import amount, counted, duration
from potluck.report.model import FED, MOST_SLOWDOWN, Model, parts_of
from potluck.report.remedies import LEAST_GAIN, Remedy

_FEWEST_BATCHES = 4
_OUTLIER = 2  # A sample that takes so many batches' time holds up those behind it.
_HICCUP_S = 0.02  # Any sample may lose its CPU for this long.

Limit = Literal["unknown", "training", "start", "uneven", "handover"] | Role

_NAMES = {
    "training": "the training step",
    "start": "starting each epoch",
    "uneven": "waiting behind slow samples",
    "handover": "passing batches to the trainer",
    "storage": "storage",
    "decode": "decoding",
    "pool": "the work on files and the pool",
    "collation": "collation",
    "other": "making samples",
}


@dataclass(frozen=True)
class Verdict:
    """What limits a loader's job, the evidence for that, and what to do about it."""

    limit: Limit
    name: str  # Of the limit.
    evidence: str
    remedies: tuple[Remedy, ...] = ()

    @property
    def headline(self) -> str:
        if self.limit == "unknown":
            return "It is too early to tell what the limit is."
        return f"{self.name[0].upper()}{self.name[1:]} is the limit."


def judge(profile: Profile) -> Verdict:
    s = profile.stretch
    if s.batches < _FEWEST_BATCHES or not (
        profile.costs and s.samples and s.seconds and s.cpu_s + s.blocked_s
    ):
        return Verdict("unknown", "", f"The loader has given {counted(s.batches, 'batch')} so far.")
    model = Model.of(profile)
    waits = f"The trainer waited for data {s.waited_s / s.seconds:.0%} of the time."
    if s.waited_s >= FED * s.seconds and 2 * model.start_s > s.waited_s:
        each = f"Starting the workers took {duration(model.start_s / max(s.epochs, 1))} an epoch."
        if (verdict := _verdict("start", f"{waits} {each}", remedies.for_start(profile, model))).remedies:
            return verdict
    if model.is_fed:
        return _limited_by_training(profile, model, waits)
    if model.slowdown > MOST_SLOWDOWN:
        return _limited_by_delivery(profile, model, waits)
    part = _limiting(model, parts_of(profile))
    name = f"the {'step' if part.node and not part.name.startswith('other ') else 'code in'} {part.name}"
    evidence = f"{waits} Making a sample takes {duration(s.cpu_s + s.blocked_s)}"
    if part.role != "other":
        evidence += f", and {part.seconds / (s.cpu_s + s.blocked_s):.0%} of that is {_doing(part)}"
    if part.role == "storage" and 2 * s.read_ahead > s.samples:
        queues = 2 * s.reads_queued > s.read_ahead
        evidence += ". Files are read ahead" + ", and more reads at once only queue" * queues
    return _verdict(part.role, f"{evidence}.", remedies.for_part(profile, model, part), name)


def most_relevant(profiles: Sequence[Profile]) -> Profile:
    """Return the loader to report first: the one most waited for or, if none matters, the one most read."""
    longest = max(profiles, key=lambda profile: profile.stretch.seconds)
    worst = max(profiles, key=lambda profile: profile.stretch.waited_s - profile.stretch.start_s)
    matters = worst.stretch.waited_s - worst.stretch.start_s >= FED * longest.stretch.seconds
    return worst if matters else longest


def _verdict(limit: Limit, evidence: str, found: Iterable[Remedy], name: str = "") -> Verdict:
    useful = tuple(remedy for remedy in found if remedy.gain >= LEAST_GAIN)
    return Verdict(limit, _NAMES.get(limit, name), evidence, useful)


def _limited_by_training(profile: Profile, model: Model, waits: str) -> Verdict:
    s = profile.stretch
    rate, says = s.samples / s.seconds, [waits]
    if s.waited_s >= FED * s.seconds and 2 * s.start_s > s.waited_s:
        says.append("Most of that was for an epoch's first batch.")
    if model.workers and 1 / model.feed_s > rate:
        possible = amount(1 / model.feed_s)
        says.append(f"It takes {amount(rate)} samples a second; the workers could make {possible}.")
    says.append("A faster loader would gain little.")
    return _verdict("training", " ".join(says), remedies.for_training(model))


def _limited_by_delivery(profile: Profile, model: Model, waits: str) -> Verdict:
    """Return the verdict for a trainer that waits although the workers have time to spare."""
    waits += f" Yet the workers could make {amount(model.slowdown)} times as many samples."
    batch_s = (model.cpu_s + model.blocked_s) * model.samples / model.batches
    wait_s = profile.stretch.waited_s / model.batches
    slow = [one.seconds for one in profile.slowest if one.seconds > max(_OUTLIER * batch_s, _HICCUP_S)]
    # A full list means that there are more such samples. A shorter one must explain the wait by itself.
    if len(slow) == MOST_LISTED or sum(slow) > profile.stretch.waited_s / 2:
        evidence = f"{waits} The slowest sample took {duration(slow[0])}, and a batch {duration(batch_s)}."
        return _verdict("uneven", evidence, remedies.for_uneven(profile, model))
    times = f"A batch takes {duration(batch_s)} to make, and the trainer waits {duration(wait_s)} for it."
    return _verdict("handover", f"{waits} {times}", remedies.for_handover(model))


def _limiting(model: Model, parts: list[Cost]) -> Cost:
    """Return the longest part. If the CPUs have run out, only CPU time counts: waiting costs nothing."""
    named_s = sum(part.seconds for part in parts if part.role != "other")
    parts = [part for part in parts if part.role != "other" or part.seconds >= named_s]
    without_waits = replace(model, blocked_s=0.0)
    if model.workers and model.feed_s < LEAST_GAIN * without_waits.feed_s:
        return max(parts, key=lambda part: part.cpu_s)
    return max(parts, key=lambda part: part.seconds)


def _doing(part: Cost) -> str:
    waiting = f", {WAITS[part.wait]}" if part.blocked_s > part.cpu_s and part.role != "storage" else ""
    return (
        ("decoding" if part.name == "decode" else part.name) + waiting + (part.where and f", at {part.where}")
    )
