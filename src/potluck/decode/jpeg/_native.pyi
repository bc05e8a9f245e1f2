from potluck.transforms.kernels import Buffer

def supported() -> bool: ...
def is_sound(content: Buffer, width: int, height: int, channels: int, /) -> bool: ...
def read_header(content: bytes, /) -> tuple[int, int, int, bytes] | None: ...
def decode(
    content: Buffer,
    width: int,
    height: int,
    channels: int,
    out: Buffer,
    part: tuple[int, int, int, int],
    layout: str | None = None,
    index: Buffer = ...,
    /,
) -> Buffer | None: ...
