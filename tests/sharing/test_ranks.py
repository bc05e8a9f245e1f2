"""Eight ranks on one machine have one copy of the data and one budget between them."""

from torch.utils.data import DistributedSampler

from potluck.client.job import Job
from potluck.protocol import messages as m
from tests.support.neighbours import FILES, SMALL_POOL, loader_of, numbered_folder, small_server, total
from tests.support.pools import MB, pool_memory_in_use
from tests.support.processes import wait_until

GB = 1000 * MB


def test_each_file_is_decoded_and_held_once_though_it_changes_ranks(root, home, monkeypatch):
    server, folder = small_server(home, monkeypatch, 200 * MB), numbered_folder(root)
    samplers = [DistributedSampler(folder, 8, rank) for rank in range(8)]
    loaders = [loader_of(folder, 0, FILES // 8, "exact", sampler=sampler) for sampler in samplers]
    held = []
    for epoch in range(2):
        for sampler, loader in zip(samplers, loaders, strict=True):
            sampler.set_epoch(epoch)
            assert [labels.tolist() for _, labels in loader] == [list(sampler)]
        held.append(pool_memory_in_use(server.pid))
    assert (total(loaders, "decoded"), total(loaders, "reused")) == (FILES, FILES)
    assert held[1] < 1.2 * held[0] < 3 * 5 * SMALL_POOL


def test_their_workers_and_batches_get_no_more_than_the_machine_has(home, server):
    def each_has_its_share():
        grants = [rank.demand(m.Demand(1, 50 * GB, 0, [0], {}, {"machine": 64 * GB})) for rank in ranks]
        return all(grant and 7 * GB < grant.memory < 8 * GB for grant in grants)

    ranks = [Job(home, "data", None) for _ in range(8)]
    assert all(rank.begin_epoch() for rank in ranks)
    wait_until(each_has_its_share, "the server has divided the memory")
