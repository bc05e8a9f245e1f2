"""A batch's fingerprint, by which a worker's replacement shows that it makes the same batches.

Every batch gets one, so of a large tensor it reads only a fixed number of words, spread evenly over them.
"""

from collections.abc import Sequence

import numpy as np
import xxhash

_WHOLE = 64 << 10  # Hashing so many bytes costs about as much as picking
_WORDS = 512  # so many words from all over.
_FEWEST_WORDS = 16
_SPREAD = (np.arange(1, _WORDS + 1) * (5**0.5 - 1) / 2) % 1  # Even at any length, and in step with no row.


def fingerprint(pickled: memoryview, contents: Sequence[memoryview]) -> int:
    digest = xxhash.xxh3_64_intdigest(pickled)
    for content in contents:
        if len(content) > max(_WHOLE // len(contents), 8 * _FEWEST_WORDS):
            words = np.frombuffer(content, np.uint64, len(content) // 8)
            spread = _SPREAD[: max(_WORDS // len(contents), _FEWEST_WORDS)]
            content = words[(spread * len(words)).astype(np.intp)].data
        digest = xxhash.xxh3_64_intdigest(content, digest)
    return digest
