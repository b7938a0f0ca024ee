import av
import numpy as np
import pytest
import soundfile

from sonant.audio.reading import AudioError, AudioSpan, audio_from_array, read_audio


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
    samples = read_audio(AudioSpan(tmp_path / "a.wav")).at_rate(16_000)
    assert samples == pytest.approx(tone(16_000), abs=0.05)


def test_a_span_takes_its_stretch_and_channel(tmp_path):
    stereo = np.random.default_rng(0).uniform(-1, 1, (8000, 2)).astype("float32")
    soundfile.write(tmp_path / "a.wav", stereo, 8000, "FLOAT")
    audio = read_audio(AudioSpan(tmp_path / "a.wav", offset=0.25, duration=0.5, channel=1))
    assert np.array_equal(audio.samples, stereo[2000:6000, 1])


def test_other_containers_go_through_ffmpeg(tmp_path):
    encode(tmp_path / "a.m4a", np.append(tone(16_000), tone(16_000, hz=900)), 16_000, "aac")
    audio = read_audio(AudioSpan((tmp_path / "a.m4a").read_bytes(), offset=1.2, duration=0.5))
    assert (audio.seconds, pitch(audio.samples, audio.rate)) == (0.5, 900)


def test_the_suffix_is_not_believed(tmp_path):
    soundfile.write(tmp_path / "a.raw", tone(8000), 8000, format="FLAC")
    assert read_audio(AudioSpan(tmp_path / "a.raw")).seconds == 1


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("private.wav", tone(8000), 8000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(AudioError, match="not readable"):
        read_audio(AudioSpan(tmp_path / "list.wav"))


def test_each_fault_is_named(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 8000, "FLOAT")
    soundfile.write(tmp_path / "a.wav", tone(8000, 3), 8000)
    encode(tmp_path / "a.m4a", tone(8000, 3), 8000, "aac")
    (tmp_path / "empty.wav").touch()
    monkeypatch.setattr("sonant.audio.reading.MAX_SECONDS", 2.5)
    for span, reason in [
        (AudioSpan(tmp_path / "absent.wav"), "missing"),
        (AudioSpan(tmp_path), "cannot be opened"),
        (AudioSpan(tmp_path / "empty.wav"), "not readable"),
        (AudioSpan(tmp_path / "nan.wav"), "not numbers"),
        (AudioSpan(tmp_path / "a.wav", offset=5), "ends before"),
        (AudioSpan(tmp_path / "a.wav", offset=2, duration=2), "ends before"),
        (AudioSpan(tmp_path / "a.wav", duration=1, channel=1), "no channel 1"),
        (AudioSpan(tmp_path / "a.wav"), "longer than the limit"),
        (AudioSpan(tmp_path / "a.m4a"), "longer than the limit"),
    ]:
        with pytest.raises(AudioError, match=reason):
            read_audio(span)


def test_arrays_of_any_type_and_orientation():
    samples = tone(8000)
    stereo = np.stack([samples, samples])
    for array in (stereo, stereo.T, (samples * 32768).astype("int16"), samples.astype("float64")):
        assert audio_from_array(array, 8000).samples == pytest.approx(samples, abs=1e-4)
    unsigned = (samples * 128 + 128).round().astype("uint8")
    assert audio_from_array(unsigned, 8000).samples == pytest.approx(samples, abs=0.01)
