"""The report: one HTML file, with no script and nothing to fetch."""

import time
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from potluck.protocol.profile import WAITS, Cost, Profile
from potluck.report import charts
from potluck.report.formatting import amount, counted, duration
from potluck.report.markup import Child, table, tag
from potluck.report.model import parts_of
from potluck.report.tree_picture import tree_picture
from potluck.report.verdict import Verdict, judge
from potluck.stored.heat_maps import HeatMap, read_heat_maps

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_ROLES = {
    "decode": "decoder",
    "kernel": "fused into a kernel",
    "library": "runs as written",
    "function": "marked with potluck.shared",
}
_MOST_SLOWEST = 10


def write_report(path: Path, profiles: Mapping[int, Profile], first: Profile | None, home: Path) -> None:
    """Write the page for these profiles, by loader number. It opens with the verdict on `first`."""
    page = render(profiles, first, read_heat_maps(home), time.time())
    path.write_text(page, encoding="utf-8")


def render(
    profiles: Mapping[int, Profile], first: Profile | None, heat_maps: Sequence[HeatMap], now: float
) -> str:
    style = Element("style")
    style.text = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "Potluck report", f": {first.command}" if first else None),
        style,
    )
    banner = tag("header", tag("b", "Potluck report"), tag("span", _date(now)))
    main = tag("main", banner, *(_body(profiles, first, heat_maps) if first else [_nothing()]))
    page = tag("html", head, tag("body", main), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _nothing() -> Element:
    why = "The program read from no DataLoader that Potluck runs, or POTLUCK_DISABLE was set."
    return tag("section", tag("h1", "No loader was measured."), tag("p", why), class_="verdict")


def _body(profiles: Mapping[int, Profile], first: Profile, heat_maps: Sequence[HeatMap]) -> Iterator[Element]:
    several = len(profiles) > 1
    names = {id(profile): f"Loader {number}: " if several else "" for number, profile in profiles.items()}
    yield _verdict(first, "h1", names[id(first)])
    if several:
        yield _section("Loaders", _loaders(profiles))
    if (tree := tree_picture(profiles)) is not None:
        roles = {step.role for profile in profiles.values() for step in profile.steps}
        keys = [tag("span", words, class_=role) for role, words in _ROLES.items() if role in roles]
        legend = tag("p", *keys, tag("span", "result kept in the pool", class_="pooled"), class_="legend")
        yield _section("The tree of steps", tree, legend)
    yield from _details(first, heat_maps)
    for number, profile in profiles.items():
        if profile is not first:
            summary = tag("summary", f"Loader {number}: {judge(profile).headline}")
            yield tag("details", summary, _verdict(profile, "h2", ""), *_details(profile, heat_maps))


def _section(title: str, *children: Child) -> Element:
    return tag("section", tag("h2", title), *children)


def _note(words: str) -> Element:
    return tag("p", words, class_="note")


def _verdict(profile: Profile, heading: str, name: str) -> Element:
    verdict, s = judge(profile), profile.stretch
    of = f"{profile.dataset}{f' of {profile.length:,}' if profile.length else ''}"
    last = s.first_epoch + s.epochs - 1
    epochs = f"epochs {s.first_epoch} to {last}" if s.epochs > 1 else f"epoch {s.first_epoch}"
    figures = {
        "samples a second": amount(s.samples / s.seconds) if s.seconds else "-",
        "of the time waiting": f"{s.waited_s / s.seconds:.0%}" if s.seconds else "-",
        "worker" + "s" * (amount(s.workers) != "1") + ", by auto" * profile.is_tuned: amount(s.workers),
        "of files reused": f"{s.reused / (s.reused + s.decoded):.0%}" if s.reused + s.decoded else "-",
    }
    return tag(
        "section",
        tag(heading, verdict.headline),
        tag("p", verdict.evidence, class_="evidence"),
        _remedies(verdict),
        tag("dl", *(tag("div", tag("dt", words), tag("dd", value)) for words, value in figures.items())),
        tag(
            "p",
            name,
            tag("code", profile.command),
            f" · pid {profile.pid} · {of} · share={profile.share}",
            f" · judged on {duration(s.seconds)} of {epochs}",
            class_="note",
        ),
        class_=f"verdict {'fed' if verdict.limit in ('training', 'unknown') else 'starved'}",
    )


def _remedies(verdict: Verdict) -> Element | None:
    hint = "Samples a second, after this change alone"
    items = [tag("li", tag("b", one.expected_gain, title=hint), one.action) for one in verdict.remedies]
    return tag("div", tag("h3", "What to do, and the gain to expect"), tag("ul", *items)) if items else None


def _loaders(profiles: Mapping[int, Profile]) -> Element:
    def row(number: int, profile: Profile) -> list[Child]:
        s = profile.stretch
        pace = [amount(s.samples / s.seconds), f"{s.waited_s / s.seconds:.0%}"] if s.seconds else ["-", "-"]
        return [str(number), profile.command, profile.dataset, *pace, judge(profile).name or "-"]

    headings = {"loader": "", "command": "typed", "dataset": "", "samples/s": "figure", "waiting": "figure"}
    return table(headings | {"limit": ""}, (row(*item) for item in profiles.items()))


def _details(profile: Profile, heat_maps: Sequence[HeatMap]) -> Iterator[Element]:
    if any(cost.seconds for cost in profile.costs):
        yield _section("Time for one sample, by step", *_steps(profile))
    if (timeline := charts.over_time(profile)) is not None:
        yield _section("Over time", timeline, _note("A dashed line marks the start of an epoch."))
    if profile.slowest:
        rows = ([duration(s.seconds), s.sample, s.file or "-"] for s in profile.slowest[:_MOST_SLOWEST])
        note = _note("The slowest of each timed batch, leaving out each worker's first sample.")
        headings = {"time": "figure", "sample": "", "file": "typed"}
        yield _section("Slowest samples", table(headings, rows), note)
    if profile.skips:
        rows = ([skip.sample, skip.cause] for skip in profile.skips)
        note = _note(f"Skipped {counted(profile.skipped, 'time')} in all. The log names every sample.")
        yield _section("Skipped samples", table({"sample": "typed", "cause": "typed"}, rows), note)
    key = profile.dataset, profile.length, profile.batch_size
    if heat_map := next((one for one in reversed(heat_maps) if one.key == key), None):
        when = f"From tuning a dataset of this class and length on {_date(heat_map.at)}."
        note = _note(f"Samples a second; the chosen setting is framed. {when}")
        yield _section("The tuner's heat map", charts.rates_table(heat_map), note)


def _steps(profile: Profile) -> list[Child]:
    parts = parts_of(profile)
    total_s, longest_s = sum(part.seconds for part in parts), max(part.seconds for part in parts)

    def row(part: Cost) -> list[Child]:
        bar = tag("div", class_=f"bar {part.role}", style=f"width:{part.seconds / longest_s:.1%}")
        return [part.name, duration(part.seconds), f"{part.seconds / total_s:.0%}", bar, _remark(part)]

    headings = {"step": "step", "time": "figure", "share": "figure", "": "bars", "notes": "note"}
    queued_s = profile.stretch.queued_s
    queue = f"A sample also waited {duration(queued_s)} for a CPU." if queued_s > total_s / 10 else None
    return [table(headings, map(row, parts)), queue and _note(queue)]


def _remark(part: Cost) -> str:
    waiting = part.blocked_s > part.cpu_s and f"{part.blocked_s / part.seconds:.0%} of it {WAITS[part.wait]}"
    reused = f"reused {counted(part.reused, 'time')}" if part.reused else ""
    runs = "fused" if part.role == "kernel" else part.remark
    return "; ".join(filter(None, [runs, waiting or "", reused, part.where]))


def _date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))
