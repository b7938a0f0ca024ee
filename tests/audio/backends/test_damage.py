"""Files that are cut short or damaged are told from whole ones, and give what they still hold."""

import io
import re
from dataclasses import replace
from functools import cache
from itertools import product

import av
import numpy as np
import pytest
import soundfile
import soxr

from sonant.audio.io import AudioSpan, lost_times, measure_seconds, read_blocks, read_signal
from sonant.audio.sources import AudioError
from sonant.corpus.reader import read_corpus
from sonant.corpus.tools.audio_stats import compute_audio_stats
from tests.helpers import speak

RATE, SECONDS = 16_000, 12
BY_LIBSNDFILE = {
    "wav": ("WAV", None),
    "aiff": ("AIFF", None),
    "rf64": ("RF64", None),
    "sphere": ("NIST", None),
    "flac": ("FLAC", None),
    "opus": ("OGG", "OPUS"),
    "vorbis": ("OGG", "VORBIS"),
    "variable mp3": ("MP3", None),
}
BY_FFMPEG = {
    "constant mp3": ("mp3", "libmp3lame", None),
    "m4a": ("ipod", "aac", None),
    "mkv": ("matroska", "aac", "mpeg4"),
    "mp4": ("mp4", "aac", "mpeg4"),
}
COMPRESSED = ["flac", "opus", "vorbis", "variable mp3", *BY_FFMPEG]


@cache
def sound():
    """Noise in the band of speech, so that no stretch is like another."""
    random = np.random.default_rng(0)
    loudness = np.repeat(random.uniform(0.05, 0.4, 10 * SECONDS), 400)
    return soxr.resample(random.uniform(-1, 1, len(loudness)) * loudness, 4000, RATE).astype("f4")


def write_with_ffmpeg(file, container_format, codec, video_codec=None, pause_at=None, **options):
    with av.open(file, "w", container_format, options) as container:
        audio = container.add_stream(codec, RATE, layout="mono")
        if video := video_codec and container.add_stream(video_codec, 2):
            video.width = video.height = 16
        for number, samples in enumerate(sound().reshape(2 * SECONDS, 1, -1)):
            frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            frame.sample_rate, frame.pts = RATE, number * RATE // 2
            for packet in audio.encode(frame):
                if pause_at and packet.pts >= pause_at * RATE:
                    packet.pts = packet.dts = packet.pts + RATE
                container.mux(packet)
            if video:
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), "u1"))))
        container.mux([*audio.encode(None), *(video.encode(None) if video else ())])


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    @cache
    def encode(kind):
        path = tmp_path_factory.mktemp("whole") / "a"
        if kind in BY_FFMPEG:
            # In Matroska, damage costs the rest of its cluster.
            options = {"movflags": "faststart", "cluster_time_limit": "1000"}
            write_with_ffmpeg(str(path), *BY_FFMPEG[kind], **options)
        else:
            container_format, subtype = BY_LIBSNDFILE[kind]
            soundfile.write(path, sound(), RATE, subtype, format=container_format)
        return path.read_bytes()

    return encode


@pytest.fixture(autouse=True)
def decoders_print_nothing(capfd):
    yield
    assert not [line for line in capfd.readouterr().err.splitlines() if "is lost" not in line]


def saved(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    return AudioSpan.of(tmp_path / "a")


def salvage(span):
    blocks = list(read_blocks(span, 30_000))
    losses = lost_times(loss for block in blocks for loss in block.lost_spans)
    return np.concatenate([block.samples for block in blocks]), losses


def assert_is_second(samples, second):
    """Lossy codecs keep the shape of the wave, which a shift by a few samples would not match."""
    assert np.corrcoef(samples[:RATE], sound()[second * RATE :][:RATE])[0, 1] > 0.9


def damaged(content, fault, share=0.45):
    start, size = int(share * len(content)), len(content) // 16
    filling = {"zeroed": bytes(size), "garbled": np.random.default_rng(1).bytes(size), "gone": b""}
    return content[:start] + filling[fault] + content[start + size :]


@pytest.mark.parametrize("kind", [*BY_LIBSNDFILE, *BY_FFMPEG])
def test_a_file_that_is_cut_short_gives_its_start_but_is_not_whole(tmp_path, encoded, kind, caplog):
    span = saved(tmp_path, encoded(kind)[: len(encoded(kind)) * 2 // 3 + 1])
    for part in (span, replace(span, offset=5, duration=4), replace(span, offset=10, duration=1)):
        with pytest.raises(AudioError, match=r"is cut short: its audio from 0:\d\d\.\d\d"):
            read_signal(part)
    assert_is_second(read_signal(replace(span, offset=4, duration=1)).samples, 4)
    samples, [(start, _)] = salvage(span)
    assert start == pytest.approx(len(samples) / RATE, abs=0.001)
    assert (5.5 if kind == "vorbis" else 6.9) < start < 8.5  # A page of Vorbis holds 2 s.
    assert float(re.search(r"cut short: its audio from 0:(\S+)", caplog.text)[1]) == pytest.approx(
        start, abs=0.01
    )


@pytest.mark.parametrize(
    ("kind", "fault"),
    [*product(COMPRESSED, ["zeroed", "garbled"]), ("wav", "garbled"), ("sphere", "garbled")],
)
def test_damage_in_the_middle_costs_only_its_own_stretch(tmp_path, encoded, kind, fault):
    span = saved(tmp_path, damaged(encoded(kind), fault))
    for part in (
        span,
        replace(span, offset=4, duration=3),
        replace(span, offset=5.7, duration=0.2),
    ):
        with pytest.raises(AudioError, match="is damaged"):
            read_signal(part)
    samples, losses = salvage(span)
    assert 3.9 < losses[0][0] < 5.6 and 5.9 < losses[-1][1] < 8
    assert len(samples) == pytest.approx(SECONDS * RATE, abs=2048)
    for second in (2, 8, 11):
        assert_is_second(samples[second * RATE :], second)
        assert_is_second(read_signal(replace(span, offset=second, duration=1)).samples, second)


@pytest.mark.parametrize("kind", ["flac", "opus", "variable mp3", "constant mp3"])
def test_time_is_kept_where_bytes_are_gone(encoded, kind):
    samples, losses = salvage(AudioSpan.of(damaged(encoded(kind), "gone")))
    assert 3.9 < losses[0][0] < 5.6
    assert_is_second(samples[9 * RATE :], 9)


@pytest.mark.parametrize("kind", ["flac", "opus", "variable mp3"])
def test_damage_near_the_start_and_in_two_places(encoded, kind):
    content = damaged(damaged(encoded(kind), "zeroed", 0.04), "garbled", 0.6)
    samples, losses = salvage(AudioSpan.of(content))
    assert len(losses) == 2 and losses[0][0] < 0.6
    assert_is_second(samples[10 * RATE :], 10)


def test_loud_sound_is_not_taken_for_garbled_bytes(tmp_path):
    random = np.random.default_rng(4)
    clipped, hiss = (10 * sound()[:RATE]).clip(-1, 1), random.normal(0, 0.3, RATE).clip(-1, 1)
    for samples in (np.concatenate([sound(), clipped, hiss]), random.uniform(-1, 1, RATE)):
        soundfile.write(tmp_path / "a.wav", samples, RATE)
        assert len(read_signal(AudioSpan.of(tmp_path / "a.wav")).samples) == len(samples)


def test_zeros_in_a_wav_file_are_pointed_out_unless_they_fall_in_a_pause(tmp_path):
    for name, start in (("in_word", 0.34), ("in_pause", 0.53)):
        samples = speak("cad bad ab")
        samples[round(start * RATE) :][:2000] = 0
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    corpus = read_corpus(tmp_path)
    ids = [utterance.id for utterance in corpus.utterances]
    stats = dict(zip(ids, compute_audio_stats(corpus, "Checking"), strict=True))
    assert stats["in_word"].dropout_at == pytest.approx(0.34, abs=0.02)
    assert not stats["in_pause"].dropout_at


def test_an_mp3_that_states_no_length_is_known_to_be_cut_by_its_last_frame(encoded):
    content = encoded("variable mp3")
    unstated = content[content.index(content[:2], 100) :]
    assert read_signal(AudioSpan.of(unstated)).seconds == pytest.approx(SECONDS, abs=0.15)
    with pytest.raises(AudioError, match="is cut short"):
        read_signal(AudioSpan.of(unstated[:-20]))
    with pytest.raises(AudioError, match="is damaged"):
        read_signal(AudioSpan.of(damaged(unstated, "zeroed")))


@pytest.mark.parametrize("kind", [*BY_LIBSNDFILE, *BY_FFMPEG])
def test_tags_and_padding_after_a_whole_file_are_not_damage(encoded, kind):
    picture = np.random.default_rng(2).bytes(300)
    for ending in (b"", b"TAG" + bytes(125), b"APETAGEX" + picture, bytes(100)):
        span = AudioSpan.of(encoded(kind) + ending)
        seconds = read_signal(span).seconds
        assert seconds == pytest.approx(SECONDS, abs=0.07)
        assert measure_seconds(span) == pytest.approx(seconds, abs=1e-6)


class Pipe:
    """It cannot seek, so a header is never completed."""

    def __init__(self):
        self.content = b""

    def write(self, content):
        self.content += content


@pytest.mark.parametrize(
    ("container_format", "codec"),
    [
        *(("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("au", "pcm_s16be"), ("flac", "flac")),
        *(("mp3", "libmp3lame"), ("matroska", "pcm_s16le"), ("adts", "aac"), ("avi", "pcm_s16le")),
    ],
)
def test_a_file_that_was_written_to_a_pipe_is_whole(container_format, codec):
    write_with_ffmpeg(pipe := Pipe(), container_format, codec)
    assert read_signal(AudioSpan.of(pipe.content)).seconds == pytest.approx(SECONDS, abs=0.15)


def test_mp3_in_a_wav_file_with_a_broken_chunk_is_never_given_to_the_noisy_library():
    write_with_ffmpeg(file := io.BytesIO(), "wav", "libmp3lame")
    whole = file.getvalue()
    assert read_signal(AudioSpan.of(whole)).seconds == pytest.approx(SECONDS, abs=0.15)
    broken = damaged(whole, "garbled").replace(b"data", b"junk\xff\xff\xff\x7fdata", 1)
    with pytest.raises(AudioError):
        read_signal(AudioSpan.of(broken))


def test_an_ogg_file_whose_last_page_is_not_marked_is_whole(encoded):
    content = encoded("opus")
    assert read_signal(AudioSpan.of(content[: content.rindex(b"OggS")])).seconds > SECONDS - 1.1


@pytest.mark.parametrize("shift", [-480, -3, 3, 24_000])
def test_imprecise_timestamps_in_an_opus_file_are_not_damage(encoded, shift):
    with (
        av.open(io.BytesIO(encoded("opus"))) as whole,
        av.open(file := io.BytesIO(), "w", "ogg") as copy,
    ):
        stream = copy.add_stream_from_template(whole.streams.audio[0])
        for packet in whole.demux():
            if packet.size:
                packet.pts = packet.dts = packet.pts + shift * (packet.pts > 5 * 48_000)
                packet.stream = stream
                copy.mux(packet)
    audio = read_signal(AudioSpan.of(file.getvalue()))
    assert audio.seconds == pytest.approx(SECONDS, abs=0.03)
    assert_is_second(audio.resample(RATE)[9 * RATE :], 9)


def test_a_pause_in_a_recording_is_silence_and_not_damage():
    write_with_ffmpeg(file := io.BytesIO(), "matroska", "pcm_s16le", pause_at=5)
    samples = read_signal(AudioSpan.of(file.getvalue())).samples
    assert not samples[5 * RATE : 6 * RATE].any()
    assert_is_second(samples[8 * RATE :], 7)


@pytest.mark.parametrize("kind", [*BY_LIBSNDFILE, *BY_FFMPEG])
def test_a_scrambled_header_gives_audio_or_a_message(tmp_path, encoded, kind):
    random, outcomes = np.random.default_rng(3), []
    for size in (0, 3, 20, 90, *[6000] * 8):
        content = np.frombuffer(encoded(kind)[:size], np.uint8).copy()
        if size:
            content[random.integers(0, min(size, 120), 3)] = random.integers(0, 256, 3)
        try:
            outcomes.append(read_signal(saved(tmp_path, content.tobytes())).seconds)
        except AudioError as error:
            outcomes.append(str(error))
    assert "the file is empty" in outcomes[0]
    assert all(isinstance(result, str) or result < 60 for result in outcomes)
