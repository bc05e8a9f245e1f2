"""`share="order"` and `"all"` with real loaders and a real server. Pixels are compared with torchvision's."""

import itertools

import psutil
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchvision import transforms

from potluck.client import control, job
from potluck.machine.timeouts import timeouts
from tests.support.neighbours import (
    FILES,
    Backwards,
    assert_epoch,
    augmentation,
    job_seed,
    labels_of,
    loader_of,
    numbered_folder,
    samples_of,
    side_by_side,
    slow_step,
    total,
    under_torchvision,
)
from tests.support.pools import pause
from tests.support.processes import is_gone, wait_until

pytestmark = pytest.mark.usefixtures("server")


def own_pixels(dataset, seed, epoch=0, indices=None, rank=0):
    return under_torchvision(dataset, (job_seed(seed), rank, epoch), indices)


def run_and_check(loaders, epoch=0, **how):
    """The loaders' seeds count from 0."""
    epochs = side_by_side(loaders, **how)
    for seed, (loader, samples) in enumerate(zip(loaders, epochs, strict=True)):
        assert_epoch(samples, own_pixels(loader.dataset, seed, epoch))
    return epochs


def test_jobs_with_other_classes_and_batch_sizes_decode_each_file_about_once(root):
    folder = numbered_folder(root)
    loaders = [loader_of(folder, 0, 7), loader_of(Backwards(root), 1, 4), loader_of(folder, 2, None)]
    first, second = (run_and_check(loaders, epoch) for epoch in range(2))
    assert labels_of(first[0]) != labels_of(second[0])
    assert total(loaders, "decoded") <= 1.25 * 2 * FILES
    assert total(loaders, "decoded") + total(loaders, "reused") == 3 * 2 * FILES
    assert total(loaders, "reordered") > 2 * FILES


def test_pixels_depend_neither_on_the_workers_nor_on_the_neighbours(root):
    dataset = Backwards(root)
    options = [{"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}, {}]
    loaders = [loader_of(dataset, 5, 3, **how) for how in options] + [loader_of(dataset, 6, 3)]
    for epoch in range(2):
        expected = own_pixels(dataset, 5, epoch)
        for samples in side_by_side(loaders)[:3]:
            assert_epoch(samples, expected)
    assert total(loaders, "reused") > 4 * FILES
    assert total(loaders, "reordered") > FILES


def test_overlapping_subsets_and_concatenations_share_what_they_have_in_common(root):
    folder, backwards = numbered_folder(root), Backwards(root)
    parts = [
        Subset(folder, range(200)),
        Subset(Subset(backwards, torch.arange(FILES)), list(range(200))),
        ConcatDataset([Subset(folder, range(120, FILES)), Subset(numbered_folder(root), range(80))]),
    ]
    parts[1].dataset.indices = parts[1].dataset.indices.numpy()
    loaders = [loader_of(part, seed) for seed, part in enumerate(parts)]
    run_and_check(loaders)
    assert total(loaders, "decoded") <= 1.25 * FILES


def test_ranks_of_two_jobs_keep_their_own_shards_and_share_across_them(root):
    folder = Subset(numbered_folder(root), range(FILES - 1))
    samplers = [DistributedSampler(folder, 2, rank, seed=seed) for seed in range(2) for rank in range(2)]
    loaders = [loader_of(folder, sampler.seed, 4, sampler=sampler) for sampler in samplers]
    for epoch in range(2):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        for sampler, samples in zip(samplers, side_by_side(loaders), strict=True):
            assert_epoch(samples, own_pixels(folder, sampler.seed, epoch, sampler, sampler.rank))
    assert total(loaders, "decoded") <= 1.3 * 2 * FILES


def test_short_epochs_hold_just_what_the_sampler_drew(root):
    folder = numbered_folder(root)

    def samplers():
        generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
        return [
            RandomSampler(folder, generator=generators[0]),
            RandomSampler(folder, num_samples=150, generator=generators[1]),
            SubsetRandomSampler(torch.arange(30, FILES), generators[2]),
        ]

    loaders = [loader_of(folder, seed, 13, sampler=s, drop_last=True) for seed, s in enumerate(samplers())]
    for seed, (sampler, samples) in enumerate(zip(samplers(), side_by_side(loaders), strict=True)):
        drawn = list(map(int, sampler))[: len(sampler) // 13 * 13]
        assert_epoch(samples, own_pixels(folder, seed, 0, drawn))
    assert all(loader.stats().reused and loader.stats().reordered for loader in loaders)


class OwnShuffle(RandomSampler):
    pass


def test_other_samplers_are_left_alone(root):
    folder = numbered_folder(root)
    part = Subset(folder, range(60))

    def samplers():
        generators = (torch.Generator().manual_seed(seed) for seed in itertools.count())
        return [
            WeightedRandomSampler(range(1, 61), 60, replacement=False, generator=next(generators)),
            RandomSampler(part, replacement=True, generator=next(generators)),
            RandomSampler(part, num_samples=90, generator=next(generators)),
            SubsetRandomSampler([*range(59), 0], next(generators)),
            OwnShuffle(part, generator=next(generators)),
            SequentialSampler(part),
            DistributedSampler(part, 1, 0, shuffle=False),
        ]

    batches = list(BatchSampler(RandomSampler(part), 5, drop_last=False))
    loaders = [loader_of(part, 0, sampler=sampler) for sampler in samplers()]
    loaders += [loader_of(part, 0, 1, batch_sampler=batches), loader_of(part, 1), loader_of(part, 2)]
    epochs = side_by_side(loaders)
    expected = [*map(list, samplers()), [index for batch in batches for index in batch]]
    assert [labels_of(epoch) for epoch in epochs[:-2]] == expected
    assert total(loaders[:-2], "reordered") == 0 < total(loaders[-2:], "reordered")
    assert not torch.equal(*(pixels for label, pixels in epochs[3] if label == 0))


def test_ranks_that_may_need_the_same_batches_keep_their_order(root, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loaders = [loader_of(numbered_folder(root), seed) for seed in range(2)]
    run_and_check(loaders)
    assert total(loaders, "reordered") == 0
    assert "several ranks" in loaders[0].explain()


def test_two_epochs_of_one_loader_at_once_are_both_whole(root):
    folder = numbered_folder(root)
    loader = loader_of(folder, 0)
    epochs = side_by_side([loader_of(folder, 1), loader, loader])
    for epoch in range(2):
        assert_epoch(epochs[1 + epoch], own_pixels(folder, 0, epoch))


def test_sample_seeds_do_not_reach_the_training_step(root):
    torch.manual_seed(0)
    before = torch.get_rng_state()
    next(iter(loader_of(numbered_folder(root), 0)))
    assert torch.equal(torch.get_rng_state(), before)


def test_all_is_common_between_jobs_and_fresh_each_epoch(root):
    chain = transforms.Compose([slow_step(), *augmentation().transforms])
    folder = numbered_folder(root, chain)
    backwards = Subset(numbered_folder(root, chain), range(FILES)[::-1])
    loaders = [loader_of(folder, 0, share="all"), loader_of(backwards, 1, 4, share="all", num_workers=1)]
    rounds = [under_torchvision(folder, (job_seed(0), number)) for number in range(2)]
    for expected in rounds:
        for samples in side_by_side(loaders):
            assert_epoch(samples, expected)
    assert not any(torch.equal(rounds[0][label], rounds[1][label]) for label in range(FILES))
    assert total(loaders, "steps_reused") > FILES
    assert_epoch(list(samples_of(loader_of(folder, 2, share="all"))), rounds[1])


def test_exact_jobs_with_one_seed_and_other_draws_still_share_their_decodes(root):
    chains = [
        [slow_step(), *augmentation(*more).transforms] for more in ([], [transforms.RandomVerticalFlip()])
    ]
    folders = [numbered_folder(root, transforms.Compose(steps)) for steps in chains]
    loaders = [loader_of(folder, 0, share="exact") for folder in folders]
    side_by_side(loaders)
    assert total(loaders, "decoded") <= 1.5 * FILES


def test_exact_jobs_with_the_same_draws_go_on_sharing_random_results(root):
    folder = numbered_folder(root, transforms.Compose([slow_step(), *augmentation().transforms]))
    loaders = [loader_of(folder, 0, share="exact", num_workers=1) for _ in range(2)]
    first, second = side_by_side(loaders)
    assert_epoch(first, dict(second))
    assert total(loaders, "steps_reused") > FILES / 2


def test_a_stalled_neighbour_costs_no_sample_and_loses_none(root):
    folder = numbered_folder(root)
    stalled = loader_of(folder, 2, batch_size=None, num_workers=1)
    iterator = iter(stalled)
    had = [next(iterator) for _ in range(10)]
    worker = psutil.Process(iterator._workers[0].pid)
    pause(worker.pid)
    try:
        loaders = [loader_of(folder, seed) for seed in range(2)]
        run_and_check(loaders)
    finally:
        worker.resume()
    assert total(loaders, "decoded") <= 1.25 * FILES
    assert_epoch([(label, pixels) for pixels, label in [*had, *iterator]], own_pixels(folder, 2))


@pytest.mark.parametrize("share", ["order", "all"])
@pytest.mark.slow
def test_a_server_killed_mid_epoch_costs_no_sample_and_the_next_epoch_shares_again(root, home, server, share):
    folder = numbered_folder(root)
    loaders = [loader_of(folder, 0, share=share), loader_of(folder, 1, 4, share=share, num_workers=1)]

    def kill(count):
        if count == FILES // 2:
            server.kill()
            wait_until(lambda: is_gone(server.pid), "the server has gone")

    for epoch in range(2):
        before = total(loaders, "reused")
        for seed, samples in enumerate(side_by_side(loaders, kill if epoch == 0 else lambda _: None)):
            salt = (job_seed(0), epoch) if share == "all" else (job_seed(seed), 0, epoch)
            assert_epoch(samples, under_torchvision(folder, salt))
    assert total(loaders, "reused") - before > FILES / 2
    assert control.status(home).server_pid != server.pid


def test_the_order_is_shared_again_within_the_epoch_in_which_the_server_was_killed(root, server, monkeypatch):
    monkeypatch.setattr(timeouts, "job_rejoin_s", 0)
    monkeypatch.setattr(timeouts, "worker_reconnect_s", 0)
    loaders, before = [loader_of(numbered_folder(root), seed) for seed in range(2)], []

    def hinder(count):
        if count == 30:
            server.kill()
            wait_until(lambda: is_gone(server.pid), "the server has gone")
        if count == 60:
            wait_until(
                lambda: all(loader._runtime.session.job.is_responsive() for loader in loaders),
                "another answers",
            )
            before.append(total(loaders, "reused"))

    for seed, samples in enumerate(side_by_side(loaders, hinder)):
        assert_epoch(samples, own_pixels(numbered_folder(root), seed))
    assert total(loaders, "reused") - before[0] > FILES / 3


def test_a_server_paused_mid_epoch_costs_no_sample_and_sharing_resumes_with_it(root, server, monkeypatch):
    loaders, before = [loader_of(numbered_folder(root), seed) for seed in range(2)], []

    def hinder(count):
        if count in (40, 80):
            for name in ("job_reply_s", "worker_reply_s"):
                monkeypatch.setattr(timeouts, name, 0.05 if count == 40 else 30)
            pause(server.pid) if count == 40 else server.resume()
        if count == 80:
            wait_until(
                lambda: all(loader._runtime.session.job.is_responsive() for loader in loaders), "it answers"
            )
            before.append(total(loaders, "reused"))

    try:
        run_and_check(loaders, after_each=hinder)
    finally:
        server.resume()
    assert total(loaders, "reused") - before[0] > FILES / 3


@pytest.mark.parametrize("fault", ["repeated", "delivered", "negative", "too large", "short"])
def test_a_wrong_proposal_costs_no_sample(root, monkeypatch, fault):
    honest, proposals = job.Job.next_samples, []

    def propose(self, count):
        proposals.append(samples := honest(self, count))
        first = {
            "repeated": samples[4:8],
            "delivered": proposals[max(0, len(proposals) - 3)][:4],
            "negative": b"\xff" * 4,
            "too large": b"\x7f" * 4,
            "short": b"",
        }[fault]
        return samples if len(proposals) % 5 else first + samples[4:]

    monkeypatch.setattr(job.Job, "next_samples", propose)
    part = Subset(numbered_folder(root), range(120))
    epochs = side_by_side([loader_of(part, seed) for seed in range(2)])
    assert [sorted(labels_of(epoch)) for epoch in epochs] == [list(range(120))] * 2
    assert len(proposals) >= 10
