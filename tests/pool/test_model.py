"""Seeded histories of a real pool, against the rule that a key gives its own bytes or nothing."""

import os
import random
from collections import Counter

import pytest

from potluck.pool.layout import BLOCK, SLOT, Layout, segment_size
from potluck.server.memory.allocator import SegmentAllocator
from tests.support.pools import check_blocks, client_of, key_of, value_of

DATASETS = ("a", "b")


def value_named(name):
    return value_of(name, random.Random(repr(name)).choice([0, 1, 63, 64, 5000, BLOCK - 128, BLOCK, 70_000]))


class History:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.allocator = SegmentAllocator(2 << 20)
        self.clients = [client_of(self.allocator.pool) for _ in range(4)]
        self.segments = [None] * 4
        self.pinned = []
        self.seen = Counter()
        self.now = 0.0
        for job in range(4):
            self.allocator.budget.join(job, DATASETS[job % 2], self.now)

    def pick_name(self, worker):
        return DATASETS[worker % 2], self.random.randrange(150)

    def publish(self, worker):
        client, name = self.clients[worker], self.pick_name(worker)
        value = value_named(name)
        if not client.has_room(value.nbytes):
            client.release_segment()
            self.lose_connection(worker)
            segment = self.allocator.allocate(name[0], segment_size(value.nbytes), 4, self.now)
            if segment is None:
                return
            self.segments[worker] = segment
            client.accept(segment.start, segment.end, segment.generation)
            self.seen["lent"] += segment.size
        had_slot = client.has_slot(key_of(name))
        client.publish(key_of(name), value)
        assert self.find(self.random.randrange(4), name) or not had_slot

    def find(self, worker, name=None):
        name = name or self.pick_name(worker)
        if found := self.clients[worker].find(key_of(name)):
            self.pinned.append((found, bytes(value_named(name))))
            self.seen["found"] += 1
        return found

    def lose_connection(self, worker):
        """The server takes the segment back, though the worker may go on writing to it."""
        if segment := self.segments[worker]:
            self.allocator.release(segment)
        self.segments[worker] = None

    def replace(self, worker):
        self.clients[worker].leave()
        self.clients[worker] = client_of(self.allocator.pool)
        self.lose_connection(worker)

    def turn_epoch(self, job):
        self.allocator.record_reads(DATASETS[job % 2], self.now)
        self.allocator.budget.finish_epoch(job, self.now)
        self.allocator.budget.begin_epoch(job, self.now)

    def tear_slots(self, _):
        layout, fd = self.allocator.pool.layout, self.allocator.pool.fd
        one, other = (layout.index + SLOT.size * self.random.randrange(16 * layout.buckets) for _ in "ab")
        cut = self.random.choice([8, 16, 17, 24])
        os.pwrite(fd, os.pread(fd, cut, other), one)

    def step(self):
        self.now += 0.01
        actions = [
            self.publish,
            self.find,
            self.lose_connection,
            self.replace,
            self.turn_epoch,
            self.tear_slots,
        ]
        self.random.choices(actions, [20, 10, 1, 1, 1, 3])[0](self.random.randrange(4))
        assert all(found.data.tobytes() == value for found, value in self.pinned)
        while len(self.pinned) > 8:
            self.pinned.pop(self.random.randrange(len(self.pinned)))[0].release()
        check_blocks(self.allocator, DATASETS)
        self.seen["retired"] += bool(self.allocator.space.retired)


@pytest.mark.parametrize("seed", range(6))
def test_values_stay_right_and_no_block_is_lost(seed):
    history = History(seed)
    for _ in range(1500):
        history.step()
    allocator = history.allocator
    assert history.seen["lent"] > 3 * allocator.capacity
    assert history.seen["found"] > 300
    assert history.seen["retired"]

    for found, _ in history.pinned:
        found.release()
    for worker in range(4):
        history.replace(worker)
        allocator.budget.leave(worker)
    taken = 0
    while segment := allocator.allocate("another", BLOCK, 1, history.now):
        taken += segment.size
    assert taken == allocator.capacity


@pytest.mark.parametrize("memory", [0, 1, BLOCK, 3 * BLOCK + 1, 10**6, 10**9, 10**12])
def test_the_parts_of_a_pool_do_not_overlap(memory):
    layout = Layout(memory)
    assert layout.generation_at(layout.size) <= layout.read_flags
    assert layout.read_flags_of(0, layout.size).stop <= layout.index
    assert (
        layout.index <= layout.bucket_of(b"\xff" * 16) < layout.segments <= layout.size <= max(memory, BLOCK)
    )
    assert vars(Layout(layout.size)) == vars(layout)
