"""Potluck's own options, from arguments and the environment."""

from potluck.machine.environment import typed

SHARES = ("exact", "order", "all", "none")

_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def checked_share(share: object) -> str:
    name = "share"
    if share is None:
        name, share = "POTLUCK_SHARE", typed("POTLUCK_SHARE").lower() or SHARES[0]
    if not isinstance(share, str) or share not in SHARES:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, SHARES))}, but got {share!r}.")
    return share


def disabled() -> bool:
    value = typed("POTLUCK_DISABLE")
    if value.lower() not in _YES + _NO:
        raise ValueError(f"POTLUCK_DISABLE must be 1 or 0, but got {value!r}.")
    return value.lower() in _YES
