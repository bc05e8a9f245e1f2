"""TorchCodec's `VideoDecoder` and `AudioDecoder`, against torch's loader."""

import copy
import os
import pickle
import random
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torchvision.transforms import v2

from potluck.context import decode_history
from potluck.patches import registry
from tests.support.image_datasets import Files, left_alone, same_on_files
from tests.support.stores import HarshStore, fetching
from tests.support.videos import decoders, ffmpeg, seen, write_video

UNSOUND = "depend on how they are reached"
KINDS = {
    "h264.mp4": {},
    "wide.mov": {"size": "64x48", "options": "-c:v libx264 -g 250"},
    "turned.mp4": {},
    "pairs.mp4": {"options": "-c:v libx264 -g 2 -output_ts_offset 1.5"},
    "uneven.mp4": {"options": r"-c:v libx264 -g 7 -vf select=gt(mod(n\,7)\,1) -fps_mode vfr"},
    "vp9.webm": {"options": "-c:v libvpx-vp9 -g 15 -deadline realtime"},
    "vp8.webm": {"options": "-c:v libvpx -g 15 -deadline realtime"},
    "av1.mkv": {"options": "-c:v libaom-av1 -g 12 -usage realtime -cpu-used 8"},
    "xvid.avi": {"options": "-c:v mpeg4 -g 12", "rate": "25"},
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    paths = {name: write_video(folder / name, **options) for name, options in KINDS.items()}
    head, kind, rest = paths["turned.mp4"].read_bytes().rpartition(b"tkhd")
    matrix = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    paths["turned.mp4"].write_bytes(head + kind + rest[:40] + matrix + rest[60:])
    assert decoders().VideoDecoder(paths["turned.mp4"])[0].shape == (3, 72, 48)
    return paths


@pytest.fixture(autouse=True)
def _ample_time(monkeypatch):
    """What is published must not depend on the machine's speed."""
    monkeypatch.setattr(decode_history, "FIRST_SPARE_S", 1000)


@pytest.fixture
def video(videos, tmp_path):
    return shutil.copy(videos["h264.mp4"], tmp_path)


@pytest.fixture
def opened(monkeypatch):
    """A list that gets each container that the library opens for a decoder."""
    library, sources = pytest.importorskip("torchcodec._core._decoder_utils"), []
    create = library.create_decoder
    monkeypatch.setattr(library, "create_decoder", lambda **given: sources.append(given) or create(**given))
    return sources


def random_call(rng, decoder):
    count, begin, end = (
        len(decoder),
        decoder.metadata.begin_stream_seconds,
        decoder.metadata.end_stream_seconds,
    )
    index, step, some = rng.randrange(-1, count + 1), rng.choice([1, 1, 2, 5]), range(rng.randrange(1, 6))
    ticks = [
        begin + rng.randrange(count) / decoder.metadata.average_fps + nudge for nudge in (0, -1e-6, 1e-6)
    ]
    time = rng.choice([*ticks, rng.uniform(begin, end), rng.uniform(begin, end), np.float32(ticks[0])])
    stop, fps = min(time + rng.uniform(0, 0.5), end), rng.choice([None, 7, 29.97, 100.0])
    indices, times = [rng.randrange(-count, count) for _ in some], [rng.uniform(begin, end) for _ in some]
    calls = [
        lambda: decoder[index],
        lambda: [seen(decoder.__getitem__, index + ahead) for ahead in some],
        lambda: decoder.get_frame_at(np.int64(index)),
        lambda: decoder[index : index + 14 : step],
        lambda: decoder.get_frames_in_range(index, index + 9, step),
        lambda: decoder.get_frames_at(indices + indices[:1]),
        lambda: decoder.get_frames_at(torch.tensor(indices)[::2]),
        lambda: decoder.get_frame_played_at(time),
        lambda: decoder.get_frames_played_at([*times, float(time)]),
        lambda: decoder.get_frames_played_in_range(time, stop),
        lambda: decoder.get_frames_played_in_range(time, stop, fps),
    ]
    return rng.choice(calls)


def program(path, seed, **options):
    """Make a few random calls on one decoder."""
    rng = random.Random(seed)
    decoder = decoders().VideoDecoder(path, dimension_order=rng.choice(["NCHW", "NHWC"]), **options)
    results = [seen(random_call(rng, decoder)) for _ in range(rng.randrange(1, 5))]
    return decoder.metadata, decoder.stream_index, results


def programs(path, count, **options):
    return Files(range(count), lambda seed: seen(lambda: program(path, seed, **options)))


def clips(path, *slices, **options):
    return Files(slices, lambda part: seen(lambda: decoders().VideoDecoder(path, **options)[part]))


class FickleStore(HarshStore):
    """A store that is full at times, and keeps losing values."""

    def __init__(self):
        super().__init__()
        self.rng = random.Random(0)

    def would_take(self, key, size, is_note=False):
        if self.values and self.rng.random() < 0.7:
            del self.values[self.rng.choice(list(self.values))]
        return self.rng.random() < 0.7


@pytest.mark.parametrize(
    ("name", "store", "threads"),
    [
        *((name, HarshStore, 1) for name in KINDS),
        ("h264.mp4", FickleStore, 1),
        ("uneven.mp4", FickleStore, 3),
    ],
)
def test_random_calls_give_the_librarys_results(name, store, threads, videos, same_through):
    stats = same_through(store(), programs(videos[name], 25, num_ffmpeg_threads=threads))
    assert stats.reused > 20, stats.left_alone
    assert not left_alone(stats, UNSOUND)


def test_only_missing_frames_are_decoded(video, same_through):
    stats = same_through(HarshStore(), clips(video, slice(0, 6), slice(3, 9), slice(0, 9, 2)))
    assert (stats.decoded, stats.reused) == (9, 8)


def test_a_second_miss_publishes_the_frames_along_the_way(video, same_through):
    same_through(store := HarshStore(), clips(video, slice(0, 4), slice(10, 12)))
    assert same_through(store, clips(video, slice(0, 12))).decoded == 0


def test_a_pooled_clip_opens_no_container(video, opened):
    expected, store = seen(lambda: decoders().VideoDecoder(video)[5:30:2]), HarshStore()
    for count in (2, 2):
        with fetching(store):
            assert seen(lambda: decoders().VideoDecoder(video)[5:30:2]) == expected
        assert len(opened) == count


def test_the_samplers_and_bytes_share(video, same_through):
    from torchcodec import samplers

    def use(_):
        with open(video, "rb") as file:
            decoder = decoders().VideoDecoder(file.read())
        by_time = samplers.clips_at_random_timestamps(decoder, num_clips=2, num_frames_per_clip=3)
        return by_time, samplers.clips_at_random_indices(decoder, num_frames_per_clip=4), list(decoder)

    assert same_through(HarshStore(), Files(range(3), use)).reused > 80


def test_options_and_streams_never_take_each_others_frames(tmp_path, same_through):
    from torchcodec.transforms import CenterCrop, Resize

    path = write_video(tmp_path / "two.mkv", "-map 0 -map 0 -filter:v:1 negate -c:v libx264")
    transforms = [[Resize((20, 32))], [v2.Resize((20, 30))], [CenterCrop((20, 30))], None]
    options = [{"stream_index": stream, "transforms": steps} for stream in (0, 1) for steps in transforms]

    def use(given):
        decoder = decoders().VideoDecoder(path, **given)
        return seen(lambda: decoder[2:5]), seen(lambda: decoder[3])

    stats = same_through(HarshStore(), Files(options, use), epochs=2)
    assert (stats.decoded, stats.reused) == (3 * len(options), 5 * len(options))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"seek_mode": "approximate"}, "exact seeking"),
        ({"output_dtype": torch.float32}, "only uint8"),
        ({"output_dtype": "auto"}, "only uint8"),
        ({"transforms": [v2.RandomCrop((20, 20))]}, "only Resize"),
        ({"transforms": [v2.Resize(20)]}, "arguments"),
    ],
)
def test_other_options_are_left_to_the_library(options, reason, video, same_through):
    stats = same_through(store := HarshStore(), clips(video, slice(3, 9), **options), epochs=2)
    assert (left_alone(stats, reason), store.values) == (2, {})


def test_bad_files_and_calls_raise_the_librarys_errors(video, tmp_path, same_through):
    os.truncate(cut := shutil.copy(video, tmp_path / "cut.mp4"), 2000)
    sources = [cut, tmp_path / "missing.mp4", tmp_path, b"", 5, write_video(tmp_path / "stream.ts"), video]
    calls = [
        lambda decoder: decoder[3:6],
        lambda decoder: decoder[6:3],
        lambda decoder: decoder[3:3],
        lambda decoder: decoder[::-1],
        lambda decoder: decoder.get_frames_at([]),
        lambda decoder: decoder.get_frames_at([3, 40]),
        lambda decoder: decoder.get_frames_at([3.0]),
        lambda decoder: decoder.get_frame_at("3"),
        lambda decoder: decoder.get_frames_played_at([0.1, float("nan")]),
        lambda decoder: decoder.get_frames_played_in_range(0.1, 0.2, fps=0),
        lambda decoder: (decoder._get_key_frame_indices(), str(decoder.cpu_fallback)),
    ]
    for source in sources:
        cases = [(source, call) for call in calls]
        dataset = Files(cases, lambda case: seen(lambda: case[1](decoders().VideoDecoder(case[0]))))
        assert same_through(HarshStore(), dataset, epochs=2).reused == (3 if source is video else 0)


def test_the_librarys_decoder_catches_up_with_the_pool(video, same_through):
    from torchcodec import _core

    def use(_):
        decoder = decoders().VideoDecoder(video)
        return decoder[4:17], _core.get_next_frame(decoder._decoder), decoder[20]

    assert same_through(HarshStore(), Files(range(2), use)).reused == 13


def damaged_video(folder):
    """Return a video whose second keyframe is damaged, and the pixels of the frames as they were."""
    path = write_video(folder / "damaged.avi", "-c:v mpeg4 -g 12 -q:v 2", rate="25")
    frames = decoders().VideoDecoder(path, dimension_order="NHWC")[:]
    sound = [frame.numpy().tobytes() for frame in frames]
    content = bytearray(path.read_bytes())
    frames = [at for at in range(len(content)) if content[at : at + 4] == b"\0\0\1\xb6"]
    middle = (frames[12] + frames[13]) // 2
    content[middle : middle + 200] = bytes(200)
    path.write_bytes(content)
    return path, sound


def pooled_frames(store, size):
    return {value[8:] for value in store.values.values() if len(value) == size + 8}


@pytest.mark.parametrize("threads", [1, 4])
def test_only_frames_before_the_damage_are_published(tmp_path, threads):
    path, sound = damaged_video(tmp_path)
    with fetching(store := HarshStore()):
        decoder = decoders().VideoDecoder(path, num_ffmpeg_threads=threads)
        for start in range(0, 24, 2):
            decoder[start : start + 2]
    assert set(sound[:4]) <= pooled_frames(store, len(sound[0])) <= set(sound[:12])


def test_damage_is_noticed_in_a_call_that_is_interrupted(tmp_path, monkeypatch):
    def interrupted(*args, **kwargs):
        decode(*args, **kwargs)
        raise TimeoutError

    path, sound = damaged_video(tmp_path)
    decode = torch.ops.torchcodec_ns.get_frames_at_indices
    with fetching(store := HarshStore()):
        decoder = decoders().VideoDecoder(path)
        with monkeypatch.context() as patch:
            patch.setattr(torch.ops.torchcodec_ns, "get_frames_at_indices", interrupted)
            with pytest.raises(TimeoutError):
                decoder[12:14]
        decoder[14:18]
    assert not pooled_frames(store, len(sound[0]))


def test_damage_that_ffmpeg_conceals_is_noticed(tmp_path, same_through):
    """It hides the damage with the frame before, which it doesn't have after a seek."""
    path, _ = damaged_video(tmp_path)
    assert not decoders().VideoDecoder(path)[10:14][2].equal(decoders().VideoDecoder(path)[12])
    stats = same_through(HarshStore(), clips(path, slice(12, 15), slice(9, 12), slice(10, 14), slice(12, 15)))
    assert (left_alone(stats, UNSOUND), stats.reused) == (4, 0)


@pytest.mark.parametrize(
    "options",
    [
        "-c:v libx264 -x264-params intra-refresh=1:keyint=10",
        "-c:v libx264 -x264-params open-gop=1:keyint=10",
        "-c:v libx264 -flags +ildct+ilme -field_order tt",
        "-c:v libx265 -preset ultrafast",
        "-c:v mjpeg",
        "-c:v prores",
    ],
)
def test_frames_that_may_differ_after_a_seek_are_not_shared(options, tmp_path, same_through):
    path = write_video(tmp_path / "video.mov", options, size="96x64")
    stats = same_through(HarshStore(), clips(path, slice(0, 14), slice(10, 14), slice(12, 14)))
    assert (left_alone(stats, UNSOUND), stats.reused) == (3, 0)


def test_without_spare_time_the_pool_is_read_but_not_filled(video, videos, same_through, monkeypatch):
    same_through(store := HarshStore(), clips(video, slice(0, 6)))
    before = dict(store.values)
    monkeypatch.setattr(decode_history, "FIRST_SPARE_S", -1000)
    assert same_through(store, clips(video, slice(0, 6), slice(3, 9), slice(20, 26))).reused == 9
    assert left_alone(same_through(store, clips(videos["vp9.webm"], slice(0, 6))), "no time") == 1
    assert store.values == before


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
def test_a_datasets_own_timeout_is_not_swallowed(error, video, monkeypatch):
    def time_out(number, frame):
        raise error("too slow")

    def interrupt(*_, **__):
        signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with fetching(HarshStore()):
            decoder = decoders().VideoDecoder(video)
            monkeypatch.setattr("potluck.patches.torchcodec_streams.MediaFile", interrupt)
            monkeypatch.setattr(torch.ops.torchcodec_ns, "get_frames_at_indices", interrupt)
            with pytest.raises(error, match="too slow"):
                decoder[3:9] if error is RuntimeError else decoders().VideoDecoder(video)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_file_objects_are_left_to_the_library(video, same_through):
    def use(_):
        with open(video, "rb") as file:
            return decoders().VideoDecoder(file)[3:9], file.tell()

    assert left_alone(same_through(HarshStore(), Files(range(2), use)), "only a path or bytes") == 2


def test_a_shared_decoder_works_in_a_copy_a_thread_and_a_forked_child(video):
    expected = decoders().VideoDecoder(video)[:]
    with fetching(HarshStore()) as counters, ThreadPoolExecutor(1) as thread:
        *_, decoder, forked = [decoders().VideoDecoder(video) for _ in range(3)]
        assert decoder[3:9].equal(expected[3:9])
        assert copy.copy(decoder)[3:9].equal(expected[3:9])
        assert thread.submit(decoder.__getitem__, slice(7, 20)).result().equal(expected[7:20])
        assert pickle.loads(pickle.dumps(decoder)).metadata == decoder.metadata
        assert counters.reused == 6
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                os._exit(0 if forked[5:30].equal(expected[5:30]) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert forked[5:30].equal(expected[5:30])


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_decoder_keeps_the_file_that_it_was_given(change, video, tmp_path):
    expected, store = decoders().VideoDecoder(video)[20:23], HarshStore()
    with fetching(store):
        decoders().VideoDecoder(video)
        decoder = decoders().VideoDecoder(video)
        os.replace(write_video(tmp_path / "new.mp4", seed=1), video)
        if change == "deleted":
            os.remove(video)
        assert decoder[20:23].equal(expected)


def test_frames_of_a_file_that_is_rewritten_are_not_published(video, tmp_path):
    other, store = write_video(tmp_path / "other.mp4", seed=1), HarshStore()
    with fetching(store):
        decoder, before = decoders().VideoDecoder(video), dict(store.values)
        shutil.copyfile(other, video)
        seen(lambda: decoder[20:23])
        assert store.values == before != {}
        ours = decoders().VideoDecoder(video)[20:23]
    assert ours.equal(decoders().VideoDecoder(other)[20:23])


def test_a_decoder_outlives_its_fetch_with_one_descriptor(video):
    expected, store = decoders().VideoDecoder(video)[:], HarshStore()
    registry.install()
    before = psutil.Process().num_fds()
    with fetching(store):
        kept = [decoders().VideoDecoder(video) for _ in range(3)]
        assert all(decoder[3:6].equal(expected[3:6]) for decoder in kept)
    assert kept[1][6:20].equal(expected[6:20])
    assert psutil.Process().num_fds() == before + 3
    del kept
    assert psutil.Process().num_fds() == before


def test_workers_share_through_a_real_pool(videos):
    stats = same_on_files(videos.values(), lambda path: decoders().VideoDecoder(path)[4:20], workers=2)
    assert stats.reused == 16 * len(videos)


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg", "m4a", "wav"])
def test_audio_is_shared_from_its_beginning(suffix, tmp_path, same_through):
    path = ffmpeg(tmp_path / f"noise.{suffix}", "anoisesrc=duration=1:sample_rate=22050:seed=1", "-ac 2")
    firsts = [({}, None), ({}, 0.5), ({"sample_rate": 16000}, None), ({"num_channels": 1}, None)]

    def use(case):
        decoder = decoders().AudioDecoder(path, **case[0])
        ranges = [(0, 0), (0.0, case[1]), (0.5, 0.7), (0.0, None), (5, 6)]
        return decoder.metadata, [seen(decoder.get_samples_played_in_range, *one) for one in ranges]

    stats = same_through(HarshStore(), Files(firsts, use), epochs=3)
    assert (stats.decoded, stats.reused) == (len(firsts), 2 * len(firsts))


def test_pooled_audio_opens_no_container(tmp_path, opened):
    path, store = ffmpeg(tmp_path / "tone.mp3", "sine=duration=1"), HarshStore()
    for _ in range(2):
        with fetching(store) as counters:
            decoders().AudioDecoder(path).get_all_samples()
    assert (len(opened), counters.reused) == (1, 1)
