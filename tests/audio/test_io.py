from dataclasses import replace

import av
import numpy as np
import pytest
import soundfile
import soxr

from sonant.audio.io import AudioSpan, read_array_blocks, read_blocks, read_signal
from sonant.audio.sources import AudioError


def span_of(recording, **part):
    return replace(AudioSpan.of(recording), **part)


def tone(rate, seconds=1.0, hz=440):
    return (0.5 * np.sin(2 * np.pi * hz * np.arange(int(rate * seconds)) / rate)).astype("float32")


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def encode(path, samples, rate, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("rate", [8000, 22_050, 48_000])
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_any_rate_and_channel_count(tmp_path, rate, channels):
    soundfile.write(tmp_path / "a.wav", np.tile(tone(rate)[:, None], channels), rate)
    samples = read_signal(span_of(tmp_path / "a.wav")).resample(16_000)
    assert samples == pytest.approx(tone(16_000), abs=0.05)


def test_a_span_takes_its_stretch_and_channel(tmp_path):
    stereo = np.random.default_rng(0).uniform(-1, 1, (8000, 2)).astype("float32")
    soundfile.write(tmp_path / "a.wav", stereo, 8000, "FLOAT")
    audio = read_signal(span_of(tmp_path / "a.wav", offset=0.25, duration=0.5, channel=1))
    assert np.array_equal(audio.samples, stereo[2000:6000, 1])


def test_other_containers_go_through_ffmpeg(tmp_path):
    encode(tmp_path / "a.m4a", np.append(tone(16_000), tone(16_000, hz=900)), 16_000, "aac")
    audio = read_signal(span_of((tmp_path / "a.m4a").read_bytes(), offset=1.2, duration=0.5))
    assert (audio.seconds, pitch(audio.samples, audio.sample_rate)) == (0.5, 900)


def test_the_suffix_is_not_believed(tmp_path):
    soundfile.write(tmp_path / "a.raw", tone(8000), 8000, format="FLAC")
    assert read_signal(span_of(tmp_path / "a.raw")).seconds == 1


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("private.wav", tone(8000), 8000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(AudioError, match="not readable"):
        read_signal(span_of(tmp_path / "list.wav"))


def test_each_fault_is_named(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 8000, "FLOAT")
    soundfile.write(tmp_path / "a.wav", tone(8000, 3), 8000)
    encode(tmp_path / "a.m4a", tone(8000, 3), 8000, "aac")
    (tmp_path / "empty.wav").touch()
    monkeypatch.setattr("sonant.audio.io.MAX_READ_SECONDS", 2.5)
    for span, reason in [
        (span_of(tmp_path / "absent.wav"), "missing"),
        (span_of(tmp_path), "cannot be opened"),
        (span_of(tmp_path / "empty.wav"), "not readable"),
        (span_of(tmp_path / "nan.wav"), "not numbers"),
        (span_of(tmp_path / "a.wav", offset=5), "ends before"),
        (span_of(tmp_path / "a.wav", offset=2, duration=2), "ends before"),
        (span_of(tmp_path / "a.wav", duration=1, channel=1), "no channel 1"),
        (span_of(tmp_path / "a.wav"), "longer than the limit"),
        (span_of(tmp_path / "a.m4a"), "longer than the limit"),
    ]:
        with pytest.raises(AudioError, match=reason):
            read_signal(span)


def audio_from_array(array, rate):
    [audio] = read_array_blocks(array, rate)
    return audio


def test_arrays_of_any_type_and_orientation():
    samples = tone(8000)
    stereo = np.stack([samples, samples])
    for array in (stereo, stereo.T, (samples * 32768).astype("int16"), samples.astype("float64")):
        assert audio_from_array(array, 8000).samples == pytest.approx(samples, abs=1e-4)
    unsigned = (samples * 128 + 128).round().astype("uint8")
    assert audio_from_array(unsigned, 8000).samples == pytest.approx(samples, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [
        *(
            ("WAV", subtype)
            for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW")
        ),
        *(("WAVEX", "PCM_24"), ("FLAC", "PCM_24"), ("NIST", "PCM_16"), ("NIST", "ULAW")),
        *(("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")),
    ],
)
def test_each_encoding_is_told_by_its_content(tmp_path, kind, subtype):
    soundfile.write(tmp_path / "a.bin", tone(16_000), 16_000, subtype, format=kind)
    samples = read_signal(span_of(tmp_path / "a.bin")).samples
    assert samples[2000:-2000] == pytest.approx(tone(16_000)[2000:-2000], abs=0.06)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.webm", "libopus"), ("a.mp4", "aac"), ("a.mkv", "flac")]
)
def test_a_late_stretch_of_a_video_is_where_it_should_be(tmp_path, name, codec):
    samples = np.zeros(48_000 * 12, "float32")
    samples[48_000 * 9 : 48_000 * 10] = tone(48_000)
    with av.open(str(tmp_path / name), "w") as container:
        video = container.add_stream("libvpx-vp9" if codec == "libopus" else "mpeg4", 1)
        video.width = video.height = 32
        sound = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*video.encode(av.VideoFrame(32, 32, "yuv420p")), *video.encode(None)])
        container.mux([*sound.encode(frame), *sound.encode(None)])
    late = read_signal(span_of(tmp_path / name, offset=8.5, duration=2))
    assert late.seconds == 2
    assert np.argmax(np.abs(late.samples) > 0.25) / 48_000 == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("length", [0, 1000, 16_044, 0x7FFF_F000, 2**31 - 1, 2**32 - 1])
def test_a_wrong_length_in_a_wav_header_loses_nothing(tmp_path, length):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    content = bytearray((tmp_path / "a.wav").read_bytes())
    content[40:44] = length.to_bytes(4, "little")
    content[4:8] = min(length + 36, 2**32 - 1).to_bytes(4, "little")
    assert read_signal(span_of(bytes(content))).samples == pytest.approx(tone(8000), abs=1e-4)


def test_a_chunk_after_the_audio_is_not_taken_for_audio(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    content = (tmp_path / "a.wav").read_bytes() + b"LIST\x10\0\0\0" + bytes(16)
    assert read_signal(span_of(content)).seconds == 1


def test_channels_in_opposite_phase_do_not_cancel():
    assert np.array_equal(audio_from_array([tone(8000), -tone(8000)], 8000).samples, tone(8000))


@pytest.mark.parametrize(("kind", "subtype"), [("MP3", None), ("OGG", "OPUS")])
def test_files_joined_end_to_end_are_read_whole(tmp_path, kind, subtype):
    content = b""
    for name in "ab":
        soundfile.write(tmp_path / name, tone(48_000, 2), 48_000, subtype, format=kind)
        content += (tmp_path / name).read_bytes()
    assert read_signal(span_of(content)).seconds == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize(("kind", "subtype"), [("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_stretches_and_blocks_of_a_lossy_file_are_as_in_the_whole(tmp_path, capfd, kind, subtype):
    rate, random = 48_000, np.random.default_rng(0)
    bursts = random.uniform(-0.5, 0.5, 6 * rate) * np.repeat(random.random(120) ** 4, rate // 20)
    speech_band = soxr.resample(soxr.resample(bursts, rate, 8000), 8000, rate)
    soundfile.write(tmp_path / "a", speech_band, rate, subtype, format=kind, compression_level=0.8)
    whole = read_signal(span_of(tmp_path / "a")).samples
    blocks = [block.samples for block in read_blocks(span_of(tmp_path / "a"), 10_000)]
    assert np.abs(np.concatenate(blocks) - whole).max() < 1e-5
    for start in range(1000, 5 * rate, 11_000):
        stretch = read_signal(span_of(tmp_path / "a", offset=start / rate, duration=0.5)).samples
        assert np.abs(stretch - whole[start : start + rate // 2]).max() < 1e-3, start
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (44_100, 2)])
def test_a_stretch_after_the_join_of_tagged_mp3s_is_as_in_the_whole(tmp_path, rate, channels):
    soundfile.write(tmp_path / "a.mp3", np.tile(tone(rate, 3)[:, None], channels), rate)
    content = 2 * (b"ID3\x03\0\0\0\0\x01\0" + bytes(128) + (tmp_path / "a.mp3").read_bytes())
    whole = read_signal(span_of(content)).samples
    stretch = read_signal(span_of(content, offset=5, duration=0.5)).samples
    assert np.abs(stretch - whole[5 * rate :][: rate // 2]).max() < 1e-3


def test_an_mp3_that_does_not_state_its_length_is_read_whole(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 16_000)
    soundfile.write(tmp_path / "a.mp3", np.append(noise, np.zeros(80_000)), 16_000)
    content = (tmp_path / "a.mp3").read_bytes()
    unstated = content[content.index(content[:2], 100) :]  # From the second frame on.
    assert read_signal(span_of(unstated)).seconds == pytest.approx(6, abs=0.2)
