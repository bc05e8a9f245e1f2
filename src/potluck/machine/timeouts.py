"""The waits and intervals that tests shorten or lengthen, in seconds.

Code reads `timeouts.name` at the moment of use, so a change also reaches processes that are forked later.
A time that no test changes stays a constant beside the code that uses it.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Timeouts:
    """How long Potluck waits for something, and how often it repeats something."""

    # The server and the pool.

    # Workers.

    # The loader.
    metrics_update_s: float = 0.25  # Between two reports of its samples to the server.

    # Files and shared functions.
    file_settle_s: float = 3.0  # How old a file's times must be before its status can identify its content.
    slow_key_s: float = 0.005  # A shared function's key may take this long, however cheap the function is.

    # The cluster.


timeouts = Timeouts()
