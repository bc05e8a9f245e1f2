"""Shared order must not move a label towards either end of an epoch, whatever the neighbours read."""

import numpy as np
import pytest

from potluck.server.order import SharedOrder

SIZE, LABELS, BATCH, WINDOW, STRETCHES = 3000, 10, 20, 200, 10
LABEL_OF = np.arange(SIZE) * LABELS // SIZE
EVERYTHING = np.arange(SIZE)
# In standard deviations of chi-squared. Over a dozen epochs, fair shuffles exceed it once in thousands.
UNFAIR = 4


class Greedy(SharedOrder):
    """Swaps across classes."""

    def _assign(self, bit, chosen):
        super()._assign(bit, chosen)
        self._members[:] = 0xFF


def without_fold(fold):
    return EVERYTHING[fold != LABEL_OF // 2]


# The first job's samples, and each neighbour's: with its speed, and the turns at which it joins and leaves.
CASES = {
    "half of the labels": (EVERYTHING, [(EVERYTHING[LABEL_OF < 5], 1, 0, None)]),
    "half of the labels, faster": (EVERYTHING, [(EVERYTHING[LABEL_OF < 5], 3, 0, None)]),
    "half of the labels, for a while": (EVERYTHING, [(EVERYTHING[LABEL_OF < 5], 1, 40, 110)]),
    "half of the labels, faster, for a while": (EVERYTHING, [(EVERYTHING[LABEL_OF < 5], 5, 15, 30)]),
    "another fold": (without_fold(0), [(without_fold(1), 1, 0, None)]),
    "two other folds, one late": (
        without_fold(0),
        [(without_fold(1), 1, 0, None), (without_fold(2), 2, 50, None)],
    ),
}


def first_jobs_epochs(order, case, seed):
    """Also how many of its samples another job had been given lately."""
    own, neighbours = CASES[case]
    chance, left, had, given_at, shared = np.random.default_rng(seed), {}, [], {}, 0
    for turn in range(2 * len(own) // BATCH):
        for number, (samples, speed, joins, leaves) in reversed(
            list(enumerate([(own, 1, 0, None), *neighbours]))
        ):
            if turn == leaves:
                order.leave(str(number))
            for _ in range(speed if joins <= turn < (leaves or SIZE) else 0):
                if not left.get(number):
                    order.begin(str(number), chance.permutation(samples).astype(np.int32))
                    left[number] = len(samples)
                batch = order.take(str(number), BATCH, WINDOW)
                left[number] -= len(batch)
                if number:
                    given_at.update(dict.fromkeys(batch, turn))
                else:
                    had += batch
                    shared += sum(turn - given_at.get(sample, -SIZE) <= 5 for sample in batch)
    return np.reshape(had, (2, -1)), shared


def unevenness(epochs):
    """How far the labels in each stretch are from even, as chi-squared in standard deviations."""
    total = freedom = 0
    for epoch in epochs:
        counts = np.array(
            [np.bincount(part, minlength=LABELS) for part in np.split(LABEL_OF[epoch], STRETCHES)]
        )
        counts = counts[:, counts.any(axis=0)]
        total += ((counts - counts.mean(axis=0)) ** 2 / counts.mean(axis=0)).sum()
        freedom += (STRETCHES - 1) * (counts.shape[1] - 1)
    return (total - freedom) / np.sqrt(2 * freedom)


def measured(order_class, case):
    runs = [first_jobs_epochs(order_class(SIZE), case, seed) for seed in range(6)]
    epochs = np.concatenate([epochs for epochs, _ in runs])
    assert all(np.array_equal(np.sort(epoch), CASES[case][0]) for epoch in epochs)
    return unevenness(epochs), sum(shared for _, shared in runs) / epochs.size


@pytest.mark.parametrize("case", CASES)
def test_each_label_is_spread_evenly_while_samples_are_shared(case):
    deviations, shared = measured(SharedOrder, case)
    assert abs(deviations) < UNFAIR
    assert shared > (0.02 if "a while" in case else 0.3)


@pytest.mark.parametrize("case", CASES)
def test_an_order_that_swaps_across_classes_is_found_out(case):
    assert measured(Greedy, case)[0] > 3 * UNFAIR
