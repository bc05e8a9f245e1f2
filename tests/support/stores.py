"""A pool inside the test's process, with no server, and ways to fetch through it."""

import contextlib

from potluck.client.store import PoolStore
from potluck.context.counters import Counters
from potluck.context.decode_history import DecodeHistory
from potluck.context.fetch import Fetch, current
from potluck.context.profiler import ChainProfiler
from potluck.loader.fetch.environment import environment
from potluck.patches import registry
from potluck.protocol.chains import DECODE, Plan


def no_node(steps):
    return []


def last_node(steps):
    return steps[-1:]


def every_node(steps):
    return steps


class HarshStore:
    """A store that overwrites a value as soon as its pin is released, so that a late read shows.

    `choose` is given the steps of a chain that can be nodes, and returns those to publish.
    """

    class Held:
        def __init__(self, store, value):
            self.store, self.data = store, memoryview(bytearray(value))
            store.pins += 1

        def release(self):
            self.data[:] = b"\x55" * len(self.data)
            self.store.pins -= 1

    def __init__(self, choose=no_node, withhold_decodes=False):
        self.values, self.pins, self.claims, self.full = {}, 0, set(), False
        self.plan, self.choose, self._withhold_decodes = Plan(), choose, withhold_decodes
        self.has_plan, self.job = False, "job"

    def send_chains(self, chains, wait):
        chosen, self.has_plan = set(self.plan.publish), True
        for first, *steps in chains:
            if first.node == DECODE:
                chosen |= {step.node for step in self.choose([s for s in steps if s.kind != "private"])}
        self.plan = Plan(frozenset(chosen), frozenset(chosen), self._withhold_decodes and bool(chosen))

    def find(self, key):
        return self.Held(self, self.values[key]) if key in self.values else None

    def read(self, key):
        return self.values.get(key)

    def find_or_claim(self, key, size, cost_s):
        if key not in self.values:
            self.claims.add(key)
        return self.find(key)

    def expects_reuse(self):
        return True

    def would_take(self, key, size, is_note=False):
        return not self.full

    def publish(self, key, *parts, is_note=False):
        if not self.full:
            self.values[key] = b"".join(parts)

    def unclaim(self, key):
        self.claims.discard(key)

    def drop_values_over(self, size):
        self.values = {key: value for key, value in self.values.items() if len(value) <= size}

    def refresh(self):
        pass

    def note_idle_time(self, seconds):
        pass

    def sweep(self):
        pass

    def report(self, report):
        pass

    def close(self):
        pass


class StoreWithoutProfiles(PoolStore):
    """The real pool, whose server is never told about any step."""

    def send_chains(self, chains, wait):
        pass


class ProfilerUntilPlanned(ChainProfiler):
    """Times nothing once a `HarshStore` has made its plan. What is timed is decoded whole."""

    def start_run(self):
        return super().start_run() and self.times_decode()

    def times_decode(self):
        return not getattr(current.fetch.store, "has_plan", True)


@contextlib.contextmanager
def fetching(store=None):
    """Activate the patches without a loader, and yield the counters."""
    registry.install()
    fetch = Fetch(store, Counters(), environment.new_profiler(), DecodeHistory())
    with fetch:
        yield fetch.counters
