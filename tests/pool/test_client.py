import contextlib
import errno
import os

import pytest

from potluck.machine.linux import HUGE_PAGE
from potluck.pool.layout import BLOCK, SLOT, round_up
from potluck.pool.locks import Locks
from potluck.pool.owner import PoolOwner
from tests.support.pools import client_of, key_of, pause, value_of
from tests.support.processes import start_script

KEY, VALUE = key_of("value"), value_of("value", 40_000)


@pytest.fixture
def pool():
    with contextlib.closing(PoolOwner(16 << 20)) as owner:
        yield owner


def lease(pool, client, blocks=8, skip=0):
    start = pool.layout.segments + skip * BLOCK
    segment = start, start + blocks * BLOCK, pool.open(start, start + blocks * BLOCK)
    if client:
        client.accept(*segment)
    return segment


@contextlib.contextmanager
def other_process(pool, action):
    """A process that has carried out `action`, and holds on to whatever that took."""
    source = f"""
        import os, sys
        from potluck.machine.forks import Descriptor
        from potluck.pool.client import PoolClient
        client, key = PoolClient(Descriptor(os.open(sys.argv[1], os.O_RDWR))), {KEY!r}
        held = {action}
        print(bool(held), flush=True)
        sys.stdin.readline()
        print(held.data.hex(), flush=True)
    """
    with start_script(source, f"/proc/{os.getpid()}/fd/{pool.fd}") as process:
        try:
            assert process.stdout.readline() == "True\n"
            yield process
        finally:
            process.kill()


def test_a_pin_outlasts_a_stop_and_goes_with_its_process(pool):
    start, end, _ = lease(pool, writer := client_of(pool))
    writer.publish(KEY, VALUE)
    with other_process(pool, "client.find(key)") as reader:
        pause(reader.pid)
        pool.invalidate(start, end)
        assert writer.find(KEY) is None
        assert not pool.is_unpinned(start, end)
    assert pool.is_unpinned(start, end)


def test_another_process_reads_a_pinned_value_after_it_is_invalidated(pool):
    start, end, _ = lease(pool, writer := client_of(pool))
    writer.publish(KEY, VALUE)
    with other_process(pool, "client.find(key)") as reader:
        pool.invalidate(start, end)
        assert reader.communicate("\n", timeout=30)[0].strip() == VALUE.hex()


def test_a_segment_is_sealed_only_once_its_writer_is_dead_and_its_values_survive(pool):
    segment = lease(pool, None)
    action = f"[client.accept(*{segment}), client.publish(key, memoryview(b'x' * 20_000))]"
    with other_process(pool, action) as writer:
        pause(writer.pid)
        assert pool.seal(*segment) is None
    assert pool.seal(*segment) == (segment[0] + 2 * BLOCK, 0)
    assert client_of(pool).find(KEY).data == b"x" * 20_000


def test_a_claim_outlasts_a_stop_and_goes_with_its_process(pool):
    client = client_of(pool)
    with other_process(pool, "client.claim(key)") as claimant:
        pause(claimant.pid)
        assert not client.claim(KEY)
        assert client.claim(key_of("another"))
    assert client.claim(KEY)


def test_pins_are_counted_and_a_second_release_does_nothing(pool):
    start, end, _ = lease(pool, client := client_of(pool))
    client.publish(KEY, VALUE)
    first, second = client.find(KEY), client.find(KEY)
    assert first.data.readonly
    first.release()
    first.release()
    assert not pool.is_unpinned(start, end)
    second.release()
    assert pool.is_unpinned(start, end)


def test_leaving_gives_up_the_segment_and_claims_but_not_pins(pool):
    segment = lease(pool, client := client_of(pool))
    client.publish(KEY, VALUE)
    client.claim(KEY)
    found = client.find(KEY)
    client.leave()
    assert client_of(pool).claim(KEY)
    assert pool.seal(*segment)
    assert not pool.is_unpinned(*segment[:2])
    assert found.data == VALUE


def test_a_forked_child_can_neither_release_its_parents_pin_nor_write_to_its_segment(pool):
    start, end, _ = lease(pool, client := client_of(pool))
    client.publish(KEY, VALUE)
    found = client.find(KEY)
    if not (child := os.fork()):
        try:
            found.release()
            client.publish(key_of("child"), VALUE)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert not pool.is_unpinned(start, end)
    assert client.find(key_of("child")) is None


def test_a_segment_that_was_taken_back_before_it_arrived_is_not_written(pool):
    segment = lease(pool, None)
    assert pool.seal(*segment) == (segment[0], 0)
    lease(pool, None)
    late = client_of(pool)
    late.accept(*segment)
    assert not late.has_room(1)


def test_a_value_recycled_between_the_look_up_and_the_pin_is_not_found(pool, monkeypatch):
    start, end, _ = lease(pool, client := client_of(pool))
    client.publish(KEY, VALUE)
    share = Locks.share

    def recycle_first(*arguments):
        pool.invalidate(start, end)
        assert pool.is_unpinned(start, end)
        return share(*arguments)

    monkeypatch.setattr(Locks, "share", recycle_first)
    assert client.find(KEY) is None
    assert pool.is_unpinned(start, end)


@pytest.mark.parametrize("shift", [-64, 0, 1, 64, 4096, 8 * BLOCK, 1 << 62])
def test_a_slot_that_points_at_other_bytes_finds_nothing(pool, shift):
    start, end, generation = lease(pool, client := client_of(pool))
    client.publish(KEY, VALUE)
    other = key_of("other")
    os.pwrite(pool.fd, SLOT.pack(other, start + 64 + shift, generation), pool.layout.bucket_of(other))
    assert client.find(other) is None
    assert pool.is_unpinned(start, end)


@pytest.mark.parametrize("writes", range(3))
def test_a_publish_that_is_cut_short_leaves_nothing_to_find(pool, monkeypatch, writes):
    lease(pool, client := client_of(pool))
    pwrite, allowed = os.pwrite, iter(range(writes))

    def failing(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOMEM, "no memory")
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", failing)
    with pytest.raises(OSError, match="no memory"):
        client.publish(KEY, VALUE)
    assert client.find(KEY) is None


def test_short_writes_of_a_value_with_several_dimensions_are_continued(pool, monkeypatch):
    lease(pool, client := client_of(pool))
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, bytes(data)[:100] or b"?", at))
    client.publish(KEY, VALUE.cast("B", (200, 200)))
    assert client.find(KEY).data == VALUE


def test_huge_pages_spare_the_values_beside_them(pool):
    first, second = client_of(pool), client_of(pool)
    blocks = (round_up(pool.layout.segments, HUGE_PAGE) + 5 * HUGE_PAGE // 2 - pool.layout.segments) // BLOCK
    lease(pool, first, blocks)
    lease(pool, second, 400, skip=blocks)
    values = {}
    for number in range(18):
        values[number] = value_of(number, 600_000 + number)
        (second, first)[number % 2].publish(key_of(number), values[number])
    assert all(first.find(key_of(number)).data.tobytes() == value.obj for number, value in values.items())
