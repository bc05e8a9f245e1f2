"""What public code uses of torch's private iterators works with Potluck's."""

import pytest
import torch
from torch.utils.data import DataLoader

import potluck
from tests.support.parity import describe


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_reset_starts_another_epoch_as_pyg_asks_for_it(options):
    def epochs(cls):
        torch.manual_seed(0)
        batches = iter(loader := cls(range(10), 3, shuffle=True, **options))
        first = list(batches)
        batches._reset(loader, False)
        second = list(batches)
        batches._reset(loader, first_iter=False)
        return describe([first, second, list(batches), batches._num_yielded, batches._num_workers])

    assert epochs(potluck.DataLoader) == epochs(DataLoader)


@pytest.mark.parametrize("cls", [DataLoader, potluck.DataLoader])
def test_the_workers_stay_listed_after_their_epoch(cls):
    batches = iter(cls(range(4), num_workers=2))
    pids = [worker.pid for worker in batches._workers]
    assert not batches._shutdown
    list(batches)
    assert [(worker.pid, worker.is_alive()) for worker in batches._workers] == [(pid, False) for pid in pids]
    assert batches._shutdown


def test_a_replaced_worker_can_be_terminated_as_ultralytics_does():
    loader = potluck.DataLoader(range(40), num_workers=1, persistent_workers=True)
    iter(loader)._workers[0].kill()
    assert len(list(loader)) == 40
    [worker] = loader._iterator._workers
    worker.terminate()
    worker.join()
    assert not worker.is_alive()
