import numpy as np
import pytest
import soundfile

from sonant.audio.effects import BackgroundNoise, Effect
from sonant.audio.io import Audio
from sonant.utils.errors import SonantError

RATE = 16_000
TIME = np.arange(2 * RATE) / RATE
IMPULSE = np.eye(1, RATE)[0]
KINDS = [
    name
    for name, cls in Effect.kinds.items()
    if issubclass(cls, Effect) and cls is not BackgroundNoise
]


def tone(hz, amplitude=0.5):
    return amplitude * np.sin(2 * np.pi * hz * TIME)


def play(kind, samples, seed=0, **settings):
    effect = Effect.kinds[kind].parse(settings)
    return effect.process_audio(
        Audio(samples.astype("float32"), RATE), np.random.default_rng(seed)
    ).samples


def pitch(samples):
    return np.abs(np.fft.rfft(samples * np.hanning(len(samples)), 4 * RATE)).argmax() / 4


def level(samples):
    return 10 * np.log10(np.mean(np.square(samples)))


def test_a_bend_glides_and_keeps_the_timing():
    bent = play("bend", tone(400) * (np.abs(TIME - 1) > 0.1), cents=1200)
    pitches = [pitch(bent[centre - 800 : centre + 800]) for centre in (1600, 8000, 30_400)]
    assert pitches == pytest.approx([400 * 2**share for share in (0.05, 0.25, 0.95)], rel=0.02)
    silent = np.flatnonzero(np.convolve(np.abs(bent), np.ones(99), "same") < 0.01) / RATE
    assert (len(bent), silent.mean()) == (len(TIME), pytest.approx(1, abs=0.02))


def test_resampling_changes_the_pitch_and_stretching_does_not():
    faster, longer = (
        play("resample", tone(400), factor=1.25),
        play("stretch", tone(400), factor=1.25),
    )
    assert (len(faster), pitch(faster)) == pytest.approx((25_600, 500), abs=1)
    assert (len(longer), pitch(longer)) == pytest.approx((40_000, 400), abs=1)
    assert level(longer) == pytest.approx(level(tone(400)), abs=0.2)


@pytest.mark.parametrize(
    ("kind", "gain", "min_delay", "max_delay"), [("chorus", 0.4, 55, 57), ("flanger", 0.71, 0, 2)]
)
def test_the_delay_of_the_copy_sweeps(kind, gain, min_delay, max_delay):
    ramp = np.linspace(0, 1, 4 * RATE, endpoint=False)
    copy = (play(kind, ramp) * (1 + gain) - ramp) / gain
    delays = 4000 * (ramp - copy)[1000:]
    assert (delays.min(), delays.max()) == pytest.approx((min_delay, max_delay), abs=0.15)


def test_echoes_are_chained():
    response = play("echo", IMPULSE, delay_seconds=0.05)
    assert np.flatnonzero(response).tolist() == [0, 800, 1600]
    assert response[[800, 1600]] / response[0] == pytest.approx([0.55, 0.075])


def test_reverberation_fades_by_60_db_in_its_time():
    response = play("reverb", IMPULSE, rt60_seconds=0.5, wet=0.5)
    assert level(response[1:1000]) - level(response[4000:5000]) == pytest.approx(30, abs=1)
    assert np.linalg.norm(response[1:]) / response[0] == pytest.approx(0.5, abs=0.01)


def test_companding_follows_its_curve():
    def gain(decibels):
        steady = np.full(4 * RATE, 10 ** (decibels / 20))
        return level(play("compand", steady, lift_db=40)[-99:]) - decibels

    assert [gain(level_db) for level_db in (-80, -60, -30, 0)] == pytest.approx(
        [-15, 25, 5, -15], abs=0.2
    )


def test_gain_clamp_and_peak():
    kinds = [("gain", {"factor": 0.5}), ("clamp", {"limit": 0.1}), ("peak", {})]
    kinds += [("peak", {"only_down": True})]
    peaks = [play(kind, tone(400), **settings).max() for kind, settings in kinds]
    assert peaks == pytest.approx([0.25, 0.1, 1, 0.5])
    assert np.median(np.abs(play("clamp", tone(400), limit=0.1))) == pytest.approx(0.1)


@pytest.mark.parametrize(("colour", "fall"), [("white", 0), ("brown", 12)])
def test_noise_has_its_colour(colour, fall):
    noise = play("noise", np.zeros(8 * RATE), amplitude=0.02, colours=[colour])
    spectrum = np.abs(np.fft.rfft(noise))
    assert level(spectrum[2000:4000]) - level(spectrum[8000:16_000]) == pytest.approx(fall, abs=1)
    assert np.abs(noise).max() == pytest.approx(0.02, rel=0.02)


def test_recorded_noise_has_its_snr_and_a_bad_file_is_reported(tmp_path, caplog):
    soundfile.write(tmp_path / "hum.wav", tone(50)[:4800], 8000)
    for source in (tmp_path, tmp_path / "hum.wav"):
        added = play("background", tone(400), source=str(source), snr_db=7) - tone(400)
        assert (level(tone(400)) - level(added), pitch(added)) == pytest.approx((7, 25), abs=0.3)
    (tmp_path / "list").write_text("absent.wav\n")
    with pytest.raises(SonantError, match="has no noise"):
        BackgroundNoise(source=str(tmp_path / "list")).check()
    assert "absent.wav is missing" in caplog.text


def test_a_telephone_passes_only_its_band():
    losses = [level(tone(hz)) - level(play("telephone", tone(hz))) for hz in (100, 1000, 5000)]
    assert (min(losses[::2]) > 30, losses[1]) == (True, pytest.approx(0, abs=0.3))


@pytest.mark.parametrize("kind", KINDS)
def test_every_effect_changes_any_audio_repeatably_and_all_channels_alike(kind):
    for length in (1, 50, 9000):
        samples = tone(300)[5 : 5 + length].astype("float32")
        played = play(kind, samples)
        assert (len(played) > 0, np.isfinite(played).all(), played.dtype) == (True, True, "float32")
    assert not np.array_equal(played, samples)
    stereo = Effect.kinds[kind]().process_audio(
        Audio.from_channels([samples] * 2, RATE), np.random.default_rng(0)
    )
    assert np.array_equal(stereo.multichannel, np.stack([played, played], axis=1))
