"""The pool's real memory stays within its size, the machine's memory and each writer's cgroups."""

import errno
import mmap
import os
import random
import re
from pathlib import Path

import pytest

from potluck.client import job, store
from potluck.machine.cgroups import MACHINE, Room
from potluck.machine.sizes import Size
from potluck.pool import owner
from potluck.pool.layout import BLOCK, segment_size
from potluck.protocol import messages as m
from potluck.server.memory import free_memory, pressure
from potluck.server.state import Peer, ServerState
from tests.support.neighbours import small_server
from tests.support.pools import MB, allocated, check_blocks, client_of, fetch, key_of, open_pool, value_of
from tests.support.processes import wait_until

PAGE = mmap.PAGESIZE


class Machine:
    """A model of the kernel's accounts around a real pool: a page is charged to whoever first wrote it."""

    def __init__(self, memory, limits, cgroups, setting=""):
        self.state, self.limits = ServerState(memory, setting), limits
        self.pool = self.state.allocator.pool
        self.own = dict.fromkeys(limits, 0)  # What the jobs themselves take.
        self.payers = {}
        self.workers = []
        for number, cgroup in enumerate(cgroups):
            peer = Peer(payers=frozenset([cgroup, MACHINE]))
            self.state.handle(Peer(), m.Join(str(number), "data", 1, "", memory, setting), 0)
            self.state.handle(peer, m.Attach(str(number), "data"), 0)
            self.workers.append((peer, client_of(self.pool)))
        self.tick()

    def account(self, writer=None):
        pages, end = [], self.pool.layout.segments
        while (start := self._next_data(end)) is not None:
            end = os.lseek(self.pool.fd, start, os.SEEK_HOLE)
            pages += range(start // PAGE, end // PAGE)
        self.payers = {page: self.payers.get(page, writer) for page in pages}

    def _next_data(self, offset):
        try:
            return os.lseek(self.pool.fd, offset, os.SEEK_DATA)
        except OSError:
            return None

    def charged(self, name):
        return PAGE * sum(name in payers for payers in self.payers.values())

    def free(self, name):
        return self.limits[name] - self.own[name] - self.charged(name)

    def tick(self):
        self.state.watch(
            [Room(name, limit, max(0, self.free(name))) for name, limit in self.limits.items()], 0
        )
        self.account()

    def borrow(self, worker, size):
        peer, client = self.workers[worker]
        client.release_segment()
        reply = self.state.handle(peer, m.AskSegment(size), 0)
        self.account()
        if isinstance(reply, m.SegmentLease):
            client.accept(reply.start, reply.end, reply.generation)
        return reply

    def publish(self, worker, name, size=30_000):
        peer, client = self.workers[worker]
        if not client.has_room(size):
            self.borrow(worker, segment_size(size))
        client.publish(key_of(name), value_of(name, size))
        self.account(peer.payers)

    def rest(self):
        for worker in range(len(self.workers)):
            self.borrow(worker, 1 << 60)

    def holds(self, name):
        found = self.workers[0][1].find(key_of(name))
        return bool(found) and not found.release()


@pytest.mark.parametrize("seed", range(3))
def test_the_pool_never_exhausts_a_limit_and_makes_way_for_jobs_that_grow(seed):
    limits, targets = {"a": 4 * MB, "b": 6 * MB, MACHINE: 8 * MB}, {}
    chance, machine, pinned, held = random.Random(seed), Machine(6 * MB, limits, "aab"), [], []
    for step in range(900):
        if step % 300 == 0:
            targets = dict.fromkeys(limits, 0)
        elif step % 300 == 200:
            targets[list(limits)[(seed + step // 300) % 3]] = 0.75
        for name, limit in limits.items():  # By less than the reserve between two looks.
            machine.own[name] = int(min(targets[name] * limit, machine.own[name] + 0.008 * limit))
        name = chance.randrange(200), chance.choice([100, 20_000, 50_000])
        machine.publish(chance.randrange(3), name, name[1])
        if found := chance.choice(machine.workers)[1].find(key_of(name)):
            pinned.append((found, value_of(name, name[1]).obj))
        if step % 5 == 0:
            machine.tick()
        assert all(machine.free(name) >= 0 for name in limits)
        assert all(found.data.tobytes() == value for found, value in pinned)
        if len(pinned) > 2:
            pinned.pop(chance.randrange(2))[0].release()
        check_blocks(machine.state.allocator, ["data"])
        held.append(machine.charged(MACHINE))
    assert max(held) > 3 * MB
    assert min(held[200:]) < 2 * MB


def test_a_cgroup_that_is_short_gets_back_its_own_newest_pages_and_later_fills_them_again():
    machine = Machine(16 * MB, {"a": 4 * MB, "b": 100 * MB}, "ab")
    for number in range(120):
        machine.publish(number % 2, number)
    machine.rest()
    machine.own["a"] = 2.1 * MB
    machine.tick()
    assert 0.3 * MB <= machine.free("a") < MB
    assert all(map(machine.holds, [0, *range(1, 120, 2)]))
    assert not machine.holds(118)
    machine.own["a"] = 0
    machine.tick()
    for number in range(0, 120, 2):
        machine.holds(number) or machine.publish(0, number)
    assert all(map(machine.holds, range(120)))


def test_a_default_pool_under_a_small_limit_fits_beside_the_job_without_giving_way():
    machine = Machine(60 * MB, {"a": 300 * MB}, "aa", m.DEFAULT_SETTING)
    for number in range(30):
        machine.publish(number % 2, number, 500_000)
        machine.tick()
        assert machine.holds(number)
    assert 3 * MB < machine.charged("a") < 0.1 * 300 * MB - 20 * MB  # The server needs some too.


@pytest.mark.parametrize("huge", [0, 0.9])
@pytest.mark.parametrize("limit", [10**9, 16 * 10**9, 10**12])
@pytest.mark.parametrize("fill_rate", [16e9, 128e9])
def test_the_allowance_is_freed_before_the_fastest_allocation_needs_it(limit, huge, fill_rate):
    def read():
        holding = pressure.Holding(held, int(huge * held))
        model.record([Room("a", limit, int(limit - own - held))], {"a": holding}, can_free=True)
        model.cautious.add("a")
        return holding

    model, own, held = pressure.Pressure(fill_rate), 0.1 * limit, 0
    while read() and (spare := min(model.spare(frozenset("a")), limit // 4 - held)):
        held += spare
    assert held > 0.05 * limit
    if huge and limit / fill_rate > 0.1:
        assert held > 0.1 * limit
    spent_s = model.tick_s() + 0.025  # The allocation begins just after a reading, and the server is late.
    while (own := min(own + spent_s * fill_rate, 0.9 * limit)) < 0.9 * limit:
        assert own + held < limit
        rate, freed = read().free_rate, min(model.shortfalls().get("a", 0), held, 1 << 30)
        held, spent_s = held - freed, freed / rate if freed else model.tick_s()
    assert own + held < limit


@pytest.mark.parametrize("fails_from", ["the start", "later"])
def test_memory_that_cannot_be_freed_is_not_counted_as_freed(monkeypatch, fails_from):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    if fails_from == "the start":
        monkeypatch.setattr(owner, "discard", refuse)
    machine = Machine(32 * MB, {"a": 4 * MB}, "aa")
    monkeypatch.setattr(owner, "discard", refuse)
    for number in range(400):
        machine.publish(0, number)
        assert machine.free("a") > 0
    assert machine.state.watch([Room("a", 4 * MB, 0)], 0) == 0
    assert sum(map(machine.holds, range(400))) > 50


def test_looking_for_values_takes_no_memory():
    pool = ServerState(2000 * MB, "").allocator.pool
    client = client_of(pool)
    assert not any(client.find(key_of(number)) for number in range(2000))
    assert allocated(pool) < MB


def test_jobs_in_a_small_cgroup_still_have_a_window():
    machine = Machine(32 * MB, {"a": 4 * MB}, "aa")
    for number in range(400):
        machine.publish(0, number)
        assert machine.holds(number)
        if number % 20 == 0:
            machine.tick()
    assert 0 < machine.free("a") < 2 * MB
    assert machine.holds(0)


def test_a_lone_job_in_a_full_cgroup_is_told_not_to_ask_again():
    machine = Machine(32 * MB, {"a": MB}, "a")
    for number in range(40):
        machine.publish(0, number)
    assert machine.borrow(0, 3 * BLOCK).room < 3 * BLOCK


def test_page_tables_count_towards_the_size_also_when_workers_come_to_a_full_pool():
    machine = Machine(4 * MB, {}, "a")
    for number in range(150):
        machine.publish(0, number)
    assert allocated(machine.pool) > 3 * MB
    for _ in range(127):
        machine.state.handle(Peer(), m.Attach("0", "data"), 0)
    for number in range(150):
        machine.publish(0, number)
    assert 2 * MB < allocated(machine.pool) <= 4 * MB - 128 * machine.pool.layout.page_tables
    check_blocks(machine.state.allocator, ["data"])


def test_a_workers_page_tables_stay_within_their_bound(monkeypatch):
    def page_tables():
        return int(re.search(r"VmPTE:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    monkeypatch.setattr("potluck.pool.layout.MOST_MAPPED", 64 * MB)
    pool = ServerState(2000 * MB, "").allocator.pool
    client = client_of(pool)
    for number in range(400):
        start = pool.layout.segments + number * (4 << 20)
        client.accept(start, start + BLOCK, pool.open(start, start + BLOCK))
        client.publish(key_of(number), value_of(number, 100))
    before, first = page_tables(), client.find(key_of(0))
    for number in range(400):
        found = client.find(key_of(number))
        assert found.data == value_of(number, 100)
        found.release()
    assert page_tables() - before < 400 * PAGE / 3
    assert first.data == value_of(0, 100)


@pytest.mark.parametrize(
    "files", [("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")]
)
def test_a_real_server_watches_the_cgroup_of_a_job_that_says_nothing(home, tmp_path, monkeypatch, files):
    def use(size):
        (tmp_path / "new").write_text(f"{size}\n")
        (tmp_path / "new").replace(tmp_path / files[1])

    (tmp_path / files[0]).write_text(f"{1000 * MB}\n")
    use(100 * MB)
    monkeypatch.setattr(store, "memory_limiters", lambda: [tmp_path])
    server, mine = small_server(home, monkeypatch, 16 * MB), job.Job(home, "data", Size(16 * MB))
    worker, pool = store.PoolStore(mine.begin_epoch()), open_pool(server.pid)
    assert [sum(fetch(worker, number) for number in range(200)) for _ in range(2)] == [0, 200]
    use(990 * MB)
    wait_until(lambda: allocated(pool) < MB, "the pool has shrunk")
    for number in range(200):
        fetch(worker, number)
    assert allocated(pool) < 2 * MB
    wait_until(lambda: "memory is short" in home.path("log").read_text(), "it is logged")
    use(100 * MB)
    wait_until(lambda: all([fetch(worker, number) for number in range(200)]), "the pool has grown again")  # noqa: C419


def test_the_machine_is_always_read(tmp_path, monkeypatch):
    [room] = free_memory.FreeMemory().read([])
    assert (room.name, 0 < room.free < room.limit) == (MACHINE, True)
    monkeypatch.setattr(Path, "read_text", lambda _: (tmp_path / "missing").read_bytes())
    assert free_memory.FreeMemory().read([]) == []


def test_the_status_gives_the_size_that_the_limits_allow():
    machine = Machine(32 * MB, {"a": 4 * MB}, "a")
    for number in range(400):
        machine.publish(0, number)
    machine.tick()
    status = machine.state.handle(Peer(), m.AskStatus(), 0)
    assert 2 * MB < status.pool_used_bytes <= status.pool_bytes < 4 * MB
    machine.limits["a"] = 400 * MB
    machine.tick()
    assert machine.state.handle(Peer(), m.AskStatus(), 0).pool_bytes == 32 * MB
