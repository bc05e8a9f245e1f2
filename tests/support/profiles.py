"""Profiles of made-up jobs, whose times follow from their costs."""

import xxhash

from potluck.client.connection import ServerConnection
from potluck.protocol import messages as m
from potluck.protocol.chains import DECODE, Step
from potluck.protocol.profile import Cost, Moment, Profile, Stretch
from tests.support.pools import MB

SAMPLES, BATCH = 6400, 32


def made(*, workers=2, cpus=8, step_ms=0.1, blocked_ms=0, decode_ms=1, steps=(), own_ms=0.1, **more):
    """Costs are for one sample. `slack` slows the workers' deliveries, and `start_s` the first of them."""
    chain = [Cost("decode", "decode", decode_ms / 1e3, node=DECODE.hex(), size=600_000)]
    for name, cost_ms in dict(steps).items():
        last = chain[-1].node
        chain.append(Cost(name, "library", cost_ms / 1e3, node=last + name, parent=last, size=600_000))
    others = [Cost("waiting for storage", "storage", 0, blocked_ms / 1e3, "storage")] if blocked_ms else []
    others.append(Cost("tokenize", "library", own_ms / 1e3, where="train.py:7 (tokenize)"))
    cpu_s, blocked_s, step_s = (
        sum(cost.cpu_s for cost in chain) + own_ms / 1e3,
        blocked_ms / 1e3,
        step_ms / 1e3,
    )
    feed_s = more.pop("slack", 1) * max((cpu_s + blocked_s) / max(workers, 1), cpu_s / cpus)
    pace_s, start_s = max(feed_s, step_s) if workers else feed_s + step_s, more.pop("start_s", 0)
    seconds, waited_s = SAMPLES * pace_s + start_s, SAMPLES * (pace_s - step_s) + start_s
    used = SAMPLES * cpu_s / seconds
    stretch = Stretch(
        first_epoch=2,
        epochs=1,
        batches=SAMPLES // BATCH,
        samples=SAMPLES,
        seconds=seconds,
        waited_s=waited_s,
        start_s=start_s,
        decoded=SAMPLES,
        workers=workers,
        trainer_cpus=0 if workers else used,
        idle_cpus=max(cpus - used, 0),
        cpu_s=cpu_s,
        blocked_s=blocked_s,
    )
    moments = [
        Moment(seconds * n / 10, seconds * n / 10, SAMPLES * n // 10, waited_s * n / 10, workers, 2)
        for n in range(1, 11)
    ]
    facts = {
        "pid": 1,
        "command": "train.py",
        "dataset": "ImageFolder",
        "length": SAMPLES,
        "batch_size": BATCH,
    }
    facts |= {"workers": workers, "prefetch_factor": 2, "cpus": cpus, "free_memory": 16 << 30}
    facts |= {"epoch_batches": SAMPLES // BATCH, "delivered": 50, "recent": (moments[0], moments[-1])}
    return Profile(stretch=stretch, costs=chain + others, moments=moments, **facts | more)


def join(home, name, profile):
    """A job on the running server, with a worker that has reported its steps. It stays while the links do."""
    loader, worker = ServerConnection(home), ServerConnection(home)
    loader.send(m.Join(name, "9:", profile.pid, profile.command, 512 * MB, f"{512 * MB} bytes"))
    loader.send(profile)
    loader.send(m.Report(samples=1000, decoded=250, reused=750))
    loader.send(m.EpochBegan(length=9, rng_id=name))
    assert all(loader.receive(30) for _ in range(2))
    nodes = [DECODE, *(xxhash.xxh3_64_digest(step.node.encode()) for step in profile.steps[1:])]
    chain = [
        Step(node, s.name, "fixed", s.cpu_s * 1e6, s.size)
        for node, s in zip(nodes, profile.steps, strict=True)
    ]
    worker.send(m.Attach(name, "9:"))
    worker.send(m.ChainProfiles([tuple(chain)], True))
    while not isinstance(worker.receive(30)[0], m.Ack):
        pass
    return loader, worker
