"""The keys that name the pool's values, and reading a small value."""

import xxhash

from potluck.context.store import Store


def read_value(store: Store, key: bytes) -> bytes | None:
    """Return a copy of a small value, or None if the pool lacks it."""
    if (held := store.find(key)) is None:
        return None
    try:
        return bytes(held.data)
    finally:
        held.release()


def content_key(content: bytes, operation: str) -> bytes:
    """Return the key of an operation's result. `operation` names all it depends on besides the content."""
    return derived_key(xxhash.xxh3_128_digest(content), operation)


def derived_key(identity: bytes, operation: str) -> bytes:
    """Return the key of an operation's result on the input that has this hash, key or file identity."""
    return xxhash.xxh3_128_digest(identity + operation.encode())
