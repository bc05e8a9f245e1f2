"""Real files for the tests of decoders."""

from tests.support.files import real_data


def odd_images(pattern, packed_palettes=True):
    """List real odd images. torchvision's results for palettes of under 8 bits vary between calls."""
    paths = [path for path in sorted(real_data("odd-images").glob(pattern)) if path.suffix]
    return [path for path in paths if packed_palettes or not _has_packed_palette(path)]


def _has_packed_palette(path):
    return path.suffix == ".png" and path.read_bytes()[24:26] in (b"\1\3", b"\2\3", b"\4\3")
