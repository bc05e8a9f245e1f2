"""One screen of `potluck top`. Every figure is in the text, so colour adds only emphasis."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from potluck.cli.status import tree_lines
from potluck.machine.notices import printable
from potluck.machine.sizes import format_size
from potluck.protocol.messages import Branch, JobStatus, Profiled, Status
from potluck.protocol.profile import Moment, Profile
from potluck.report.formatting import amount, counted, duration
from potluck.report.model import FED
from potluck.report.verdict import judge

_STALE_S, _STALE_BATCHES = 3.0, 3  # A job reports nothing between batches.
_STARVED = 0.3
_BAR, _POOL_BAR = 10, 16
_FRAME_LINES = 7  # Headings, gaps and the pool.
_HEADING = f"{'job':4}{'epoch':21}{'samples/s':>9}{'waiting':>9}{'workers':>9}{'reused':>8}  limit"
_LIMITS = {
    "training": "training step",
    "start": "epoch starts",
    "uneven": "slow samples",
    "handover": "passing batches",
    "pool": "files and pool",
}


@dataclass(frozen=True)
class TimedStatus:
    """The server's status and its jobs' profiles, at one time."""

    at: float
    status: Status
    profiles: Mapping[int, Profiled]  # By job.


def dashboard(now: TimedStatus, before: TimedStatus, height: int | None = None) -> RenderableType:
    """Return the screen. Reuse in the tree counts since `before`; what would not fit `height` is left out."""
    status = now.status
    jobs, nodes = len(status.jobs), len(status.tree)
    if height is not None and 2 * jobs + nodes > (room := max(height - _FRAME_LINES, 4)):
        room -= 2  # For the lines that say what is left out.
        jobs = min(jobs, max(room - min(nodes, room // 3), 2) // 2)
        nodes = min(nodes, room - 2 * jobs)
    title = f"  server {status.server_pid}, {counted(len(status.jobs), 'job')}"
    saved = f", {duration(status.saved_s)} of CPU time saved" if status.saved_s else ""
    lines: list[RenderableType] = [_line(("Potluck", "bold"), title + saved), _line()]
    if status.jobs:
        lines.append(_line((_HEADING, "bold")))
        lines += [line for job in status.jobs[:jobs] for line in _job(job, now.profiles.get(job.number))]
        lines += [*_more(len(status.jobs) - jobs, "job"), _line()]
    if status.tree:
        lines += [_tree(now, before, nodes), *_more(len(status.tree) - nodes, "step"), _line()]
    used = f" {format_size(status.pool_used_bytes)} of {format_size(status.pool_bytes)}"
    files = f"; {status.decoded:,} decoded, {status.reused:,} reused"
    bar = _bar(status.pool_used_bytes / max(status.pool_bytes, 1), _POOL_BAR)
    return Group(*lines, _line(("Pool ", "bold"), bar, used + files))


def _line(*parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _more(count: int, noun: str) -> list[Text]:
    return [_line((f"and {counted(count, f'more {noun}')}", "dim"))] if count else []


def _bar(share: float, width: int) -> Text:
    full = round(min(share, 1.0) * width)
    return Text.assemble(("█" * full, "cyan"), ("░" * (width - full), "dim"))


def _job(job: JobStatus, profiled: Profiled | None) -> Iterator[Text]:
    dataset = f"{printable(profiled.profile.dataset)}, " if profiled else ""
    about = f"  pid {job.pid}, {dataset}{job.share}"
    yield _line((f"{job.number:<3} ", "bold"), printable(job.command), (about, "dim"))
    if profiled is None:
        yield _line(f"    {job.epoch:<3} starting")
        return
    profile, (rate, waiting) = profiled.profile, _recent_rate(profiled)
    workers = f"{profile.workers}{' auto' * profile.is_tuned}"
    reused = f"{job.reused / (job.reused + job.decoded):.0%}" if job.reused + job.decoded else "-"
    colour = (
        "" if waiting is None else "green" if waiting < FED else "yellow" if waiting < _STARVED else "red"
    )
    yield _line(
        f"    {profile.recent[1].epoch if profile.recent else job.epoch:<3} ",  # The one that the bar shows.
        _progress(profile),
        f"{amount(rate):>10}",
        (f"{'-' if waiting is None else f'{waiting:.0%}':>9}", colour),
        f"{workers:>9}{reused:>8}  ",
        _limit(profile) if waiting is not None else (f"idle {duration(profiled.age_s)}", "dim"),
    )


def _progress(profile: Profile) -> Text:
    if not (profile.epoch_batches or profile.finished):
        return Text(f"{counted(profile.delivered, 'batch'):16}")
    share = 1.0 if profile.finished else min(profile.delivered / profile.epoch_batches, 1.0)
    return Text.assemble(_bar(share, _BAR), f" {int(100 * share):>3}% ")


def _recent_rate(profiled: Profiled) -> tuple[float, float | None]:
    """Return the samples a second and the share of waiting, of the last few seconds. None for an idle job."""
    stretch = profiled.profile.stretch
    quiet = profiled.age_s > max(_STALE_S, _STALE_BATCHES * stretch.seconds / max(stretch.batches, 1))
    if quiet or profiled.profile.recent is None:
        return 0.0, None
    first, last = profiled.profile.recent
    if last.seconds <= first.seconds or last.samples <= first.samples:
        first = Moment(0.0, 0.0, 0, 0.0, 0, 0)
    seconds = max(last.seconds - first.seconds, 1e-9)
    waiting = min(max(last.waited_s - first.waited_s, 0) / seconds, 1.0)
    return (last.samples - first.samples) / seconds, waiting


def _limit(profile: Profile) -> str:
    verdict = judge(profile)
    return _LIMITS.get(verdict.limit) or printable(re.sub("^the (step|code in) ", "", verdict.name)) or "-"


def _tree(now: TimedStatus, before: TimedStatus, count: int) -> Table:
    branches, seconds = now.status.tree, now.at - before.at
    rates = {number: _recent_rate(profiled)[0] for number, profiled in now.profiles.items()}
    earlier = dict(zip(_paths(before.status.tree), before.status.tree, strict=True))
    figures = [Column(name, justify="right", no_wrap=True) for name in ("cost", "samples/s", "reused/s")]
    names = [Column("step", no_wrap=True, max_width=30), Column("jobs", no_wrap=True, max_width=9)]
    table = Table(*names, *figures, Column(no_wrap=True, style="green"), box=None, pad_edge=False)
    rows = zip(branches, _paths(branches), tree_lines([branch.depth for branch in branches]), strict=True)
    for branch, path, lines in list(rows)[:count]:
        reused = branch.reused - earlier.get(path, branch).reused
        table.add_row(
            Text.assemble((lines, "dim"), printable(branch.name)),
            ",".join(map(str, branch.jobs)),
            "-" if branch.cost_us is None else duration(branch.cost_us / 1e6),
            amount(sum(rates.get(job, 0.0) for job in branch.jobs)),
            amount(reused / seconds) if reused > 0 and seconds > 0 else "",
            "shared" if branch.published else "",
        )
    return table


def _paths(branches: list[Branch]) -> Iterator[tuple[object, ...]]:
    """Yield for each node the names and jobs that identify it in another status."""
    names: list[str] = []
    for branch in branches:
        names[branch.depth :] = [branch.name]
        yield (*names, *branch.jobs)
