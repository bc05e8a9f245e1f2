from . import Box, Buffer

MAX_SIDE: int

def paths() -> list[str]: ...
def blend(pixels: Buffer, channels: int, towards: int, factor: float, path: str, /) -> None: ...
def render(
    source: Buffer,
    shape: tuple[int, int, int],
    box: Box,
    size: tuple[int, int],
    resample: int,
    window: Box,
    flip_x: bool,
    flip_y: bool,
    out: Buffer,
    planar: bool,
    table: Buffer | None,
    vertical_first: bool,
    path: str,
    /,
) -> None: ...
