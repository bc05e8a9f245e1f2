"""How a sample's time divides, and how long the same epochs would take if something were changed. Pure."""

from dataclasses import dataclass, replace

import msgspec

from potluck.protocol.profile import Cost, Profile

_INSTANT_S = 1e-9
# For a loader that has no workers to measure: starting one, and passing a batch from one to the trainer.
_LAUNCH_S, _HANDOVER_S = 0.015, 2e-4
_LEAST_SLOWDOWN, MOST_SLOWDOWN = 0.7, 1.6
FED = 0.1  # Waiting for less of the time than this is not worth acting on.
# Waiting for less than this, beside workers that are so much quicker than the step, is only hiccups.
_HICCUPS, _QUICKER = 0.25, 1.25


def parts_of(profile: Profile) -> list[Cost]:
    """Return the parts of a sample's time, with the steps of one name as one, as of several views."""
    parts: dict[str, Cost] = {}
    for cost in profile.costs:
        if known := parts.get(cost.name):
            times = {"cpu_s": known.cpu_s + cost.cpu_s, "blocked_s": known.blocked_s + cost.blocked_s}
            cost = msgspec.structs.replace(max(known, cost, key=lambda one: one.seconds), **times)
        parts[cost.name] = cost
    return list(parts.values())


@dataclass(frozen=True)
class Model:
    """A job's costs, from which its time follows: the slower of workers and trainer sets the pace."""

    samples: int
    batches: int
    epochs: int
    workers: float
    cpus: float  # That the trainer and its workers can get.
    launch_s: float  # For each worker, over all the epochs.
    # For one sample.
    cpu_s: float
    blocked_s: float
    step_s: float
    trainer_cpu_s: float
    handover_s: float = 0.0  # Where `step_s` doesn't yet allow for it.
    is_fed: bool = True  # Whether the trainer sets the pace, once an epoch has begun.
    slowdown: float = 1.0  # The workers' measured time over their ideal one. Unknown while it is fed.

    @staticmethod
    def of(profile: Profile) -> "Model":
        s = profile.stretch
        samples, batches, seconds = max(s.samples, 1), max(s.batches, 1), max(s.seconds, _INSTANT_S)
        trainer_cpu_s = s.trainer_cpus * seconds / samples
        if s.workers:
            first_batches_s = s.epochs * samples / batches * (s.cpu_s + s.blocked_s + s.queued_s)
            if profile.is_stream:  # It is opened again in each epoch, whichever workers do so.
                first_batches_s = max(first_batches_s, s.epochs * s.first_batch_s)
            launch_s, handover_s = max(s.start_s - first_batches_s, 0.0) / s.workers, 0.0
        else:
            launch_s, handover_s = _LAUNCH_S * s.epochs, _HANDOVER_S * batches / samples
            trainer_cpu_s = max(trainer_cpu_s - s.cpu_s, 0.0)
        used = (s.cpu_s + trainer_cpu_s) * samples / seconds
        # On a busy machine nothing is idle, yet workers that blocked less would get their turns.
        turns = min(profile.cpus, max(s.workers, 1)) * s.cpu_s / max(s.cpu_s + s.queued_s, _INSTANT_S)
        model = Model(
            samples=samples,
            batches=batches,
            epochs=s.epochs,
            workers=s.workers,
            cpus=max(min(profile.cpus, max(used + s.idle_cpus, turns)), _INSTANT_S),
            launch_s=launch_s,
            cpu_s=s.cpu_s,
            blocked_s=s.blocked_s,
            step_s=max(seconds - s.waited_s, 0.0) / samples,
            trainer_cpu_s=trainer_cpu_s,
            handover_s=handover_s,
        )
        waiting = (s.waited_s - s.start_s) / max(seconds - s.start_s, _INSTANT_S)
        if waiting < (_HICCUPS if s.workers and model.step_s > _QUICKER * model.feed_s else FED):
            return model
        measured = (seconds - model.start_s) / samples / model.feed_s
        return replace(model, is_fed=False, slowdown=max(measured, _LEAST_SLOWDOWN) if s.workers else 1.0)

    @property
    def start_s(self) -> float:
        return self.launch_s * self.workers

    @property
    def feed_s(self) -> float:
        """The time between two samples from workers that are never held up."""
        by_workers = (self.cpu_s + self.blocked_s) / max(self.workers, 1)
        return max(by_workers, (self.cpu_s + self.trainer_cpu_s) / self.cpus, _INSTANT_S) * self.slowdown

    @property
    def seconds(self) -> float:
        making_s = self.cpu_s + self.blocked_s
        if not self.workers:
            return max(self.samples * (self.step_s + making_s), _INSTANT_S)
        stepping_s = self.step_s + self.handover_s + making_s * self.epochs / self.batches
        return self.start_s + self.samples * max(self.feed_s, stepping_s)

    def gain(self, changed: "Model") -> float:
        return self.seconds / changed.seconds

    def sped_up(self, part: Cost, times: float) -> "Model":
        saved = 1 - 1 / times
        return replace(
            self,
            cpu_s=max(self.cpu_s - saved * part.cpu_s, 0.0),
            blocked_s=max(self.blocked_s - saved * part.blocked_s, 0.0),
        )

    def best_workers(self, most: int, tolerance: float) -> "Model":
        """Return the model with the fewest workers whose time is within `tolerance` of the best."""
        models = [replace(self, workers=count) for count in range(1, most + 1)]
        shortest_s = min(model.seconds for model in models)
        return next(model for model in models if model.seconds <= shortest_s * (1 + tolerance))
