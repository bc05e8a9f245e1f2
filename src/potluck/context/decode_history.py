"""What earlier fetches found out about which work on decodes is wasted."""

from dataclasses import dataclass


@dataclass(slots=True)
class Backoff:
    """A decoder's consecutive calls that were left to its library. The longer, the fewer are inspected."""

    outlasts_epoch: bool  # True if none of the decoder's calls has been shared in this epoch.
    label: str = ""  # The last call's key in `Counters.left_alone`.
    length: int = 0
    to_skip: int = 0  # How many more calls go to the library without being inspected.


class DecodeHistory:
    """The back-off of each decoder, and the switch for partial decoding."""

    def __init__(self) -> None:
        self.backoffs: dict[str, Backoff] = {}  # By the decoder's name.
        self.decodes_partly = True  # Until an image is needed again after a part of it has been decoded.

    def start_epoch(self) -> None:
        self.backoffs = {name: backoff for name, backoff in self.backoffs.items() if backoff.outlasts_epoch}
        self.decodes_partly = True
