"""A pooled decode's description is checked before any byte is copied by it."""

import pytest

from potluck.cache import arrays


def pooled(*description):
    return memoryview(b"".join(arrays.join(description, memoryview(bytes(48)))))


@pytest.mark.parametrize(
    ("shape", "strides"),
    [([48], [0]), ([48], [-1]), ([48], [2]), ([1 << 40], [1]), ([-6, -8], [8, 1]), ([], [])],
)
def test_a_shape_that_does_not_match_the_bytes(shape, strides):
    with pytest.raises(ValueError, match="not a pooled decode"):
        arrays.unpack_array(pooled("|u1", shape, strides, None))
    with pytest.raises(ValueError, match="not a pooled decode"):
        arrays.unpack_tensor(pooled("uint8", shape, strides, None, True))


def test_a_type_that_is_not_a_number():
    assert arrays.unpack_array(pooled("<f8", [6], [8], None))[0].tolist() == [0] * 6
    with pytest.raises(ValueError, match="the type"):
        arrays.unpack_array(pooled("|O", [6], [8], None))
    with pytest.raises(ValueError, match="the type"):
        arrays.unpack_tensor(pooled("load", [6], [1], None, True))
