"""Amounts and durations, as people read them."""


def duration(seconds: float) -> str:
    for unit, size, most in (("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 120), ("min", 60, 120)):
        if seconds / size < most:
            return f"{amount(seconds / size)} {unit}"
    return f"{amount(seconds / 3600)} h"


def amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 9.95 else f"{number:.1f}".removesuffix(".0")


def counted(number: float, noun: str) -> str:
    shown = amount(number)
    return f"{shown} {noun}" if shown == "1" else f"{shown} {noun}{'es' if noun.endswith('ch') else 's'}"
