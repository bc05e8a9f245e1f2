"""What TorchCodec's video and audio decoders hold in place of their C++ decoder, while the pool serves them.

The library's Python code still checks the arguments and builds the results. It passes its C++ decoder to
torch operators, which pass the call on to a `Stream`. That opens the container only for what the pool lacks.
"""

import time
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from types import ModuleType
from typing import Any

import msgspec
import numpy as np
import torch

from potluck.cache import arrays, front
from potluck.cache.front import Lookup, derived_key
from potluck.context.counters import Counters
from potluck.context.fetch import Fetch, active_fetch
from potluck.context.store import Held
from potluck.decode.arrays import UNUSUAL, Sharing
from potluck.decode.stream_sources import Content, MediaFile

NUMBERS = {int, float, np.int32, np.int64, np.float32, np.float64}
OPERATORS = torch.ops.torchcodec_ns  # Empty until the library is imported.
UNSOUND = "the file is damaged or changing, or its frames may depend on how they are reached"
NOT_NOW = "the pool lacks it, and there is no room or no time to add it"
MOST_OWED_S = 0.05  # Of spare time, to finish work that would be of no use in part.

Source = Content | MediaFile

_SOME_FRAMES = 256 << 10  # A stream is worth describing only while the pool takes values of this size.
_SECONDS_PER_BYTE = 1e-6  # Of an audio file, generously. Bounds the wait for another worker's decode.


class Stream:
    """One stream of a container, with the options of one decoder. It may outlive the fetch that made it."""

    CREATE: str  # The names, in the library's module, of the function that opens such a stream
    METADATA: str  # and of the class of its metadata.

    def __init__(
        self, sharing: Sharing, library: ModuleType, options: dict[str, Any], source: Source
    ) -> None:
        self._sharing, self._library, self._options, self._source = sharing, library, options, source
        self._opened: Any = None
        self._is_left = False  # To the library, for good, since nobody knows what state that is in.
        self._described_in: Counters | None = None  # Which stands for a fetch, without keeping it alive.

    def begin(self, fetch: Fetch, identity: bytes, own: Callable[[], Any]) -> Any:
        """Return what the library's function would, with this stream for the C++ decoder if it is shared."""
        self._key = identity
        if self._read(fetch, UNSOUND):
            self._sharing.leave(fetch, UNSOUND)
            return own()
        if record := self._read(fetch, "description"):
            number, fields, description = msgspec.msgpack.decode(record)
            fields = {name: Fraction(*one) if type(one) is list else one for name, one in fields.items()}
            self._prepare(description)
            return self, number, getattr(self._library, self.METADATA)(**fields)
        self._source.close()
        _, number, metadata = self._opened = own()
        if not self._may_publish(fetch, lookup := self._lookup(fetch, "description", _SOME_FRAMES)):
            self._sharing.leave(fetch, NOT_NOW)
            return self._opened
        began, self._described_in = time.thread_time(), fetch.counters
        description = self._describe()
        fetch.history.spare_time.add(began - time.thread_time())
        if description is None or not self._source.is_unchanged():
            self._mark_unsound(fetch)
            return self._leave_for_good(fetch, UNSOUND, self.open)
        fields = {
            name: one.as_integer_ratio() if type(one) is Fraction else one
            for name, one in vars(metadata).items()
        }
        lookup.publish(msgspec.msgpack.encode((number, fields, description)))
        self._prepare(description)
        return self, number, metadata

    @classmethod
    def __torch_function__(cls, operator: Any, _: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        self, kwargs = args[0], kwargs or {}

        def own() -> Any:
            return operator(self.open()[0], *args[1:], **kwargs)

        if self._is_left:
            return own()
        fetch, (name, names) = active_fetch(), _signature(operator)
        shares = fetch is not None and fetch.store is not None and fetch.on_open is None
        options = dict(zip(names, args[1:], strict=False), **kwargs)
        return self._call(fetch if shares else None, name, options, own)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.open()[0].__reduce_ex__(protocol)

    def open(self) -> Any:
        """Return the library's C++ decoder, the stream's number and its metadata."""
        if self._opened is None:
            create = getattr(self._library, self.CREATE)
            self._opened = self._source.open(lambda source: create(source=source, **self._options))
        return self._opened

    def _describe(self) -> object:
        """Return the plain data that `_prepare` needs, or None if the stream can't be shared."""
        return ()

    def _prepare(self, description: Any) -> None:
        """Get ready for calls, without opening the container."""

    def _call(self, fetch: Fetch | None, name: str, options: dict[str, Any], own: Callable[[], Any]) -> Any:
        """Return the result of the operator with this name. `own` makes the caller's own call."""
        raise NotImplementedError

    def _catch_up(self) -> None:
        """Bring the library's decoder to where the calls that the pool served would have left it."""
        raise NotImplementedError

    def _leave_for_good(self, fetch: Fetch | None, reason: str, own: Callable[[], Any]) -> Any:
        if fetch:
            self._sharing.leave(fetch, reason)
        self._is_left = True
        self._catch_up()
        return own()

    def _may_publish(self, fetch: Fetch, lookup: Lookup) -> bool:
        """Whether there is time and room for the value. A new stream may borrow time, to be of use."""
        least_s = -MOST_OWED_S if self._is_new_in(fetch) else 0
        return fetch.history.spare_time.left_s() > least_s and lookup.has_room()

    def _is_new_in(self, fetch: Fetch) -> bool:
        return self._described_in is fetch.counters

    def _mark_unsound(self, fetch: Fetch | None) -> None:
        if fetch and fetch.store:
            fetch.store.publish(self._lookup(fetch, UNSOUND).key, b"1", is_note=True)

    def _read(self, fetch: Fetch, what: object) -> bytes | None:
        return (lookup := self._lookup(fetch, what)).store.read(lookup.key)

    def _lookup(self, fetch: Fetch, what: object, size: int = 0, cost_s: float = 0.0) -> Lookup:
        assert fetch.store is not None
        key = derived_key(self._key, repr(what))
        return Lookup(fetch.store, fetch.counters, key, self._sharing.node, size, cost_s)


@cache
def _signature(operator: Any) -> tuple[str, list[str]]:
    """Return an operator's name, and those of its arguments after the decoder."""
    return operator.__name__.partition(".")[0], [one.name for one in operator._schema.arguments[1:]]


class AudioStream(Stream):
    """Shares a decoder's first call, if that starts at the beginning.

    The samples of any later call depend on the earlier ones, and an excerpt from elsewhere seldom recurs.
    """

    CREATE, METADATA = "create_audio_decoder", "AudioStreamMetadata"

    _served: dict[str, Any] | None = None  # The arguments of the call that the pool served.

    def _call(self, fetch: Fetch | None, name: str, options: dict[str, Any], own: Callable[[], Any]) -> Any:
        start, stop = options.get("start_seconds"), options.get("stop_seconds")
        plain = name == "get_frames_by_pts_in_range_audio" and type(start) in NUMBERS
        plain &= stop is None or type(stop) in NUMBERS
        if plain and start == stop:  # It decodes nothing. Hugging Face's datasets get the rate this way.
            return own()
        if not (fetch and plain and start == 0) or self._served:
            reason = "only a decoder's first call is shared, from the beginning" if plain else UNUSUAL
            return self._leave_for_good(fetch, reason, own)
        size = fetch.profiler.size_of(self._sharing.node) or self._source.size
        lookup = self._lookup(fetch, stop and float(stop), size, self._source.size * _SECONDS_PER_BYTE)
        use, compute = partial(self._use, fetch, lookup, options), partial(self._compute, fetch, lookup, own)
        return front.get_or_compute(lookup, use, compute)

    def _use(self, fetch: Fetch, lookup: Lookup, options: dict[str, Any], held: Held) -> Any:
        self._served = options
        self._sharing.note_shared(fetch, lookup.key, None, len(held.data))
        (first_s, cost_s), samples = arrays.split(held.data)
        fetch.history.spare_time.add(cost_s)
        return arrays.unpack_tensor(samples), torch.tensor(first_s, dtype=torch.float64, device="cpu")

    def _compute(self, fetch: Fetch, lookup: Lookup, own: Callable[[], Any]) -> Any:
        self._is_left, began = True, time.thread_time()
        samples, first_s = result = own()
        cost_s = time.thread_time() - began
        parts = self._may_publish(fetch, lookup) and arrays.pack_tensor(samples)
        if parts and self._source.is_unchanged():
            lookup.publish(*arrays.join((first_s.item(), cost_s), memoryview(parts[0])), parts[1])
        fetch.history.spare_time.add(began + cost_s - time.thread_time())
        fetch.counters.decoded += 1
        self._sharing.note_shared(fetch, lookup.key, cost_s, samples.nbytes)
        return result

    def _catch_up(self) -> None:
        if self._served:
            OPERATORS.get_frames_by_pts_in_range_audio(self.open()[0], **self._served)
