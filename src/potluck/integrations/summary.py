"""The closing lines of `potluck run`, from the totals of the program's processes."""

from collections import Counter
from typing import Any

_FED = 0.05  # Waiting for less of the time than this is not worth acting on.

_ADVICE = {
    "none": "a loader has no workers; give it num_workers=1 or more, and add --tune.",
    "fixed": "add --tune, which adjusts the workers during training.",
    "stream": "`potluck tune` shows what limits the IterableDataset.",
}


def closing_lines(entries: list[dict[str, Any]]) -> list[str]:
    outsiders = sorted({entry["outsider"] for entry in entries if "outsider" in entry})
    lines = [f"{name} ran without Potluck." for name in outsiders]
    if not (ranks := [entry for entry in entries if "pid" in entry]):
        return lines or ["no loader was seen: the program did not read from a torch DataLoader."]
    if all(rank["disabled"] for rank in ranks):
        return ["POTLUCK_DISABLE is set, so the loaders were torch's."]
    counts = {name: sum(rank[name] for rank in ranks) for name in ("samples", "decoded", "reused", "fused")}
    waits = _merged(ranks, "waits")
    waited, seconds = sum(waits.values()), sum(rank["seconds"] for rank in ranks)
    part = min(waited / seconds, 1.0) if seconds else 0.0
    each = f" in each of {len(ranks)} processes, on average" if len(ranks) > 1 else ""
    lines += [
        f"{counts['samples']:,} samples; waited {waited / len(ranks):,.1f} s for data{each} "
        f"({part:.0%} of the time since the first read).",
        f"{counts['reused']:,} reused from the pool, {counts['decoded']:,} decoded, "
        f"{counts['fused']:,} runs of steps fused.",
        "next: " + _next_step(part, waits, counts, _merged(ranks, "left_alone")),
    ]
    return ["".join(c if c.isprintable() else "?" for c in line) for line in lines]


def _merged(ranks: list[dict[str, Any]], name: str) -> Counter[str]:
    total: Counter[str] = Counter()
    for rank in ranks:
        total.update(rank[name])
    return total


def _next_step(part: float, waits: Counter[str], counts: dict[str, int], left_alone: Counter[str]) -> str:
    if part < _FED:
        return "nothing; loading data is not what limits this run."
    if advice := _ADVICE.get(waits.most_common(1)[0][0]):
        return advice
    if not counts["decoded"] + counts["reused"]:
        return "Potluck saw no decode; mark the dataset's costly pure function with potluck.shared."
    if left_alone and 2 * (worst := left_alone.most_common(1)[0])[1] >= counts["samples"]:
        return f"look at what was left alone {worst[1]:,} times ({worst[0]}); loader.explain() has its cost."
    if counts["reused"] < counts["decoded"]:
        return "most files were decoded afresh; raise POTLUCK_MEMORY, or run several jobs with --share order."
    return "the workers are tuned and most decodes are reused; more CPUs would help most."
