"""Receiving and checking other machines' samples in a local worker.

A node may have other files, module globals or arithmetic. So a worker uses nothing from a node before it has
made one of that node's samples itself and found it equal, and it goes on checking now and then.
"""

import pickle
from collections import Counter
from typing import Any

from potluck.cluster import serialise
from potluck.cluster.messages import unpack_attachment
from potluck.cluster.sample_maker import SampleMaker
from potluck.context.counters import Counters
from potluck.loader.epoch.failures import summary
from potluck.loader.fetch.fetcher import WHOLE
from potluck.loader.workers.messages import QueuedTask

_UNCHECKED_PARTS = 64  # Of one node, between two checks.
_MOST_ERRORS = 3  # Errors in a row.
# Before a sample is said to differ. A transform with its own generator may repeat itself by chance.
_SAMPLES_TRIED, _LEAST_TRIES = 32, 3
_DIFFERS = (
    "its samples differ from those made here. It may have other files, libraries or CPU "
    "instructions, or lack a global or an environment variable that the script has set"
)


class CheckingReceiver:
    """The `SampleReceiver` for a cluster. Its receipt holds the count of samples and the rejected nodes."""

    def __init__(self, dataset: Any, batched: bool) -> None:
        self._maker = SampleMaker(dataset, batched)
        self._unchecked_left: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._rejected: set[str] = set()
        self._epoch = 0

    def receive(self, task: QueuedTask, counters: Counters) -> tuple[dict[int, Any], tuple[int, set[str]]]:
        if task.epoch != self._epoch:  # A script may change persistent workers in ways that miss a node.
            self._epoch = task.epoch
            self._unchecked_left.clear()
        admitted, total = {}, 0
        for node, label, packed in unpack_attachment(task.attachment) if task.attachment else ():
            if node in self._rejected:
                continue
            try:
                samples, count, their_counters = pickle.loads(packed)
                differs = not self._unchecked_left[node] and self._differs(task.task.indices, samples, count)
            except Exception as error:
                self._errors[node] += 1
                if self._errors[node] >= _MOST_ERRORS:
                    reason = f"its samples can't be read or made here ({summary(error)})"
                    self._reject(node, label, reason, counters)
                continue
            if differs:  # The next may well be equal, as when a flip hides the difference.
                self._reject(node, label, _DIFFERS, counters)
                continue
            self._errors[node] = 0
            self._unchecked_left[node] = (self._unchecked_left[node] or _UNCHECKED_PARTS) - 1
            admitted.update(samples)
            counters.add(their_counters)
            total += count
        return admitted, (total, self._rejected)

    def _differs(self, task: bytes, samples: dict[int, Any], count: int) -> bool:
        position = next(iter(samples), WHOLE)
        theirs, ours = serialise.comparable_bytes(samples[position]), set()
        for _ in range(max(_LEAST_TRIES, _SAMPLES_TRIED // (count if position == WHOLE else 1))):
            ours.add(serialise.comparable_bytes(self._maker.make(task, [position], Counters())[position]))
            if theirs in ours or len(ours) > 1:  # A dataset that doesn't repeat itself promises nothing.
                return False
        return True

    def _reject(self, node: str, label: str, reason: str, counters: Counters) -> None:
        self._rejected.add(node)
        counters.warn(f"node {label} is not used any more, because {reason}.")
