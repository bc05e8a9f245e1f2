"""What `potluck run` says and writes at the end, from the totals of the program's processes."""

from pathlib import Path
from typing import Any

import msgspec

from potluck.client.home import Home
from potluck.machine.notices import printable
from potluck.protocol.profile import Profile
from potluck.report.verdict import judge, most_relevant


def closing_lines(entries: list[dict[str, Any]]) -> list[str]:
    bypasses = sorted({entry["bypass"] for entry in entries if "bypass" in entry})
    lines = [f"{printable(name)} ran without Potluck." for name in bypasses]
    if not (ranks := [entry for entry in entries if "pid" in entry]):
        return lines or ["no loader was seen: the program did not read from a torch DataLoader."]
    if all(rank["disabled"] for rank in ranks):
        return ["POTLUCK_DISABLE is set, so the loaders were torch's."]
    counts = {name: sum(rank[name] for rank in ranks) for name in ("samples", "decoded", "reused", "fused")}
    waited, seconds = (sum(rank[name] for rank in ranks) for name in ("waited_s", "seconds"))
    part = min(waited / seconds, 1.0) if seconds else 0.0
    each = f" in each of {len(ranks)} processes, on average" if len(ranks) > 1 else ""
    return [
        *lines,
        f"{counts['samples']:,} samples; waited {waited / len(ranks):,.1f} s for data{each} "
        f"({part:.0%} of the time since the first read).",
        f"{counts['reused']:,} reused from the pool, {counts['decoded']:,} decoded, "
        f"{counts['fused']:,} runs of steps fused.",
        f"next: {printable(_next_step(_profiles(entries)))}",
    ]


def report(entries: list[dict[str, Any]], path: Path) -> str:
    """Write the report, and return the line that says so."""
    from potluck.report.page import write_report

    profiles = _profiles(entries)
    try:
        first = most_relevant(profiles) if profiles else None
        write_report(path, dict(enumerate(profiles, 1)), first, Home.from_environment().folder)
    except OSError as error:
        return printable(f"the report can't be written to {path}: {error.strerror}.")
    return printable(f"the report is in {path}.")


def _profiles(entries: list[dict[str, Any]]) -> list[Profile]:
    return [msgspec.convert(one, Profile) for entry in entries for one in entry.get("profiles", [])]


def _next_step(profiles: list[Profile]) -> str:
    if not profiles or (verdict := judge(profile := most_relevant(profiles))).limit == "unknown":
        return "nothing yet; the run was too short to tell what limits it."
    if verdict.limit == "training":
        return "nothing; loading data is not what limits this run."
    if not verdict.remedies:
        return f"{verdict.name} is the limit. --report FILE shows where the time goes."
    best = verdict.remedies[0]
    may_tune = best.kind == "workers" and profile.workers > 0 and not profile.is_stream
    tune = " --tune does that without an edit." if may_tune else ""
    expect = f" Expect {best.expected_gain}." if best.is_known else ""
    return f"{verdict.name} is the limit. {best.action}{expect}{tune}"
