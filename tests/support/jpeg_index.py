"""Indexes of JPEG scans that pass their checksums and are wrong."""

VERSION, CHECKSUMS_SIZE = 1, 16


def _remainder(byte):
    for _ in range(8):
        byte = byte >> 1 ^ 0x82F63B78 * (byte & 1)
    return byte


REMAINDERS = [_remainder(byte) for byte in range(256)]


def forged(index, rng):
    """The index with some bits of its points flipped, and its own checksum made right again."""
    if not index:
        return index
    body, crc = bytearray(index[:-4]), VERSION
    for _ in range(rng.choice([1, 3, 100])):
        point = rng.randrange((len(index) - CHECKSUMS_SIZE) // 8)
        body[8 * point + rng.choice([0, 0, 0, 1, rng.randrange(8)])] ^= 1 << rng.randrange(8)
    for byte in body:
        crc = crc >> 8 ^ REMAINDERS[(crc ^ byte) & 255]
    return bytes(body) + crc.to_bytes(4, "little")
