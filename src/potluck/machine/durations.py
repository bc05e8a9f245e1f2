"""Lengths of time, as people type them."""

import re

_PART = r"(\d+\.?\d*|\.\d+)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)(?![a-z])[\s,]*"
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", re.ASCII)
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d{1,2}(?!\d))")
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_EXAMPLES = "Give a time such as 90s, 30m, 2h, 1h30m or 01:30:00."


def parse_duration(text: str, name: str) -> float:
    """Return a time in seconds. `30` and `1:30` are refused: programs disagree on their unit."""
    typed = _DECIMAL_COMMA.sub(".", " ".join(text.lower().split())) if len(text) < 60 else ""
    if re.fullmatch(r"0+(\.0*)?", typed):
        return 0.0
    if clock := _CLOCK.fullmatch(typed):  # As Slurm writes it.
        return sum(
            int(part or 0) * unit for part, unit in zip(clock.groups(), _SECONDS.values(), strict=True)
        )
    parts = re.findall(_PART, typed, re.ASCII) if re.fullmatch(f"(?:{_PART})+", typed, re.ASCII) else []
    if parts and len({unit[0] for _, unit in parts}) == len(parts):
        return sum(float(number) * _SECONDS[unit[0]] for number, unit in parts)
    problem = "has no unit" if re.fullmatch(r"[\d.:]+", typed) else "is not a length of time"
    raise ValueError(f"{name}={text!r} {problem}. {_EXAMPLES}")
