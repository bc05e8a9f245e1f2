"""The log callback that counts FFmpeg's complaints, in a process of its own."""

import ctypes.util
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, sys
from potluck.decode import ffmpeg_log

ffmpeg, heard = ctypes.CDLL(sys.argv[1]), []
listen = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(
    lambda context, level, text, arguments: heard.append(text)
)
for step in sys.argv[2:]:
    if step == "attach":
        count = ffmpeg_log.counter(sys.argv[1])
        count()
    elif step in ("listen", "silence"):
        ffmpeg.av_log_set_callback(listen if step == "listen" else None)
before = count()
ffmpeg.av_log(None, 16, b"error %d\\n", 7)
ffmpeg.av_log(None, 24, b"warning\\n")
ffmpeg.av_log(None, 40, b"concealing\\n")
print(before, count() - before, len(heard))
"""


@pytest.mark.parametrize(
    ("steps", "counts", "printed"),
    [
        ("attach", "0 2 0", "error 7\nwarning\n"),
        ("listen attach", "0 2 3", ""),
        ("attach listen", "1 2 3", ""),  # While another callback was set, complaints may have been missed.
        ("silence attach", "0 2 0", ""),
    ],
)
def test_messages_are_counted_and_go_where_they_would_have(steps, counts, printed):
    library = ctypes.util.find_library("avutil") or pytest.skip("FFmpeg is not installed")
    command = [sys.executable, "-c", PROGRAM, library, *steps.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == (counts, printed)
