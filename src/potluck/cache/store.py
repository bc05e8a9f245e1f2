"""The keys that name the pool's values, and reading a small value."""

import xxhash

from potluck.context.store import Store


def read_value(store: Store, key: bytes) -> bytes | None:
    """A copy of a small value, or None if the pool lacks it."""
    if (held := store.find(key)) is None:
        return None
    try:
        return bytes(held.data)
    finally:
        held.release()


def content_key(content: bytes, recipe: str) -> bytes:
    """The key of what `recipe` makes of `content`. The recipe names all else that the result depends on."""
    return derived_key(xxhash.xxh3_128_digest(content), recipe)


def derived_key(identity: bytes, recipe: str) -> bytes:
    """The key of what `recipe` makes of the input that has this hash, key or file identity."""
    return xxhash.xxh3_128_digest(identity + recipe.encode())
