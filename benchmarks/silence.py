"""Measure what silence, hiss, faint speech and non-speech sounds do to a model's transcripts.

python benchmarks/silence.py MODEL [--only speech|non-speech] [--corpus an4] [--greedy]

The first table has the WER on a corpus's test clips, as they are and altered, so it needs a model
of that corpus. The second counts the words written for 30 s of each sound, and suits any model.
These sounds are made here, by other code than the synthetic non-speech that training uses.
"""

import argparse

import numpy as np
from common import corpus, print_hardware

import sonant
from sonant.audio.io import read_signal
from sonant.corpus.reader import read_corpus
from sonant.corpus.splits import sample_utterances
from sonant.text.scoring import ErrorRates, UtteranceScore

RATE, SECONDS = 16_000, 30
TIME = np.arange(RATE * SECONDS) / RATE


def gain(decibels):
    return 10 ** (decibels / 20)


def noise(seconds, decibels, rng, slope=0.0):
    """Return noise whose power falls as frequency ** `slope`: 0 is white, 1 pink and 2 brown."""
    samples = rng.standard_normal(count := round(seconds * RATE))
    if slope:
        hz = np.fft.rfftfreq(count, 1 / RATE).clip(min=20)
        samples = np.fft.irfft(np.fft.rfft(samples) * hz ** (-slope / 2), count)
    return samples * gain(decibels) / samples.std()


def hum(seconds, decibels):
    """Return mains hum at 60 Hz, with some harmonics."""
    time = np.arange(round(seconds * RATE)) / RATE
    return gain(decibels) * sum(np.sin(2 * np.pi * 60 * n * time) / n for n in (1, 2, 3, 5, 7))


def silence(seconds):
    return np.zeros(round(seconds * RATE))


def around(clip, make):
    """Put a sound from `make` on each side of the clip."""
    return np.concatenate([make(), clip, make()])


def to_16_bits(samples):
    return np.round(samples * 32768) / 32768


def without_last_pause(clip):
    """Cut the clip after its last 10 ms that are within 25 dB of the loudest."""
    powers = clip[: len(clip) // 160 * 160].reshape(-1, 160).var(axis=1)
    return clip[: 160 * (np.flatnonzero(powers > powers.max() * gain(-50))[-1] + 1)]


ALTERED = {
    "As they are": lambda clip, rng: clip,
    "1 s of silence on each side": lambda clip, rng: around(clip, lambda: silence(1)),
    "4 s of silence before": lambda clip, rng: np.append(silence(4), clip),
    "20 s of silence on each side": lambda clip, rng: around(clip, lambda: silence(20)),
    "1 s of hiss at -50 dB on each side": lambda clip, rng: around(
        clip, lambda: noise(1, -50, rng)
    ),
    "3 s of hiss at -80 dB on each side": lambda clip, rng: around(
        clip, lambda: noise(3, -80, rng)
    ),
    "20 s of hiss at -66 dB before": lambda clip, rng: np.append(noise(20, -66, rng), clip),
    "20 s of hiss at -50 dB on each side": lambda clip, rng: around(
        clip, lambda: noise(20, -50, rng)
    ),
    "5 s of hiss at -35 dB on each side": lambda clip, rng: around(
        clip, lambda: noise(5, -35, rng)
    ),
    "5 s of pink noise at -50 dB on each side": lambda clip, rng: around(
        clip, lambda: noise(5, -50, rng, slope=1)
    ),
    "5 s of hum at -45 dB on each side": lambda clip, rng: around(clip, lambda: hum(5, -45)),
    "Ending on their last sound": lambda clip, rng: without_last_pause(clip),
    "50 dB quieter": lambda clip, rng: clip * gain(-50),
    "50 dB quieter, in 16 bits": lambda clip, rng: to_16_bits(clip * gain(-50)),
    "Stereo of opposite polarity": lambda clip, rng: np.stack(
        [clip, noise(len(clip) / RATE, -70, rng) - 0.9 * clip], axis=1
    ),
}
PAIRED = {
    "In pairs": lambda first, second, rng: np.append(first, second),
    "In pairs, with 10 s of hiss between": lambda first, second, rng: np.concatenate(
        [first, noise(10, -55, rng), second]
    ),
    "In pairs, the second 20 dB quieter": lambda first, second, rng: np.append(
        first, second * gain(-20)
    ),
    "In pairs, the second 40 dB quieter": lambda first, second, rng: np.append(
        first, second * gain(-40)
    ),
    "In pairs, the first 30 dB quieter": lambda first, second, rng: np.append(
        first * gain(-30), second
    ),
}


def repeat(seconds, make):
    """Repeat a sound at this interval. `make` takes the times since the sound began."""
    time = TIME[: round(seconds * RATE)]
    return np.concatenate([make(time) for _ in range(int(SECONDS / seconds) + 1)])[: len(TIME)]


def sine(hz, time):
    return np.sin(2 * np.pi * hz * time)


def pitch(rng, lowest=262):
    """Return the frequency of a random note of the pentatonic scale."""
    return lowest * 2 ** (rng.choice([0, 2, 4, 7, 9, 12]) / 12)


def plucked(hz, time, rng):
    """Synthesise a plucked string by the method of Karplus and Strong (1983)."""
    periods = [rng.uniform(-1, 1, round(RATE / hz))]
    while len(periods) * len(periods[0]) < len(time):
        periods.append((periods[-1] + np.roll(periods[-1], 1)) * 0.498)
    return np.concatenate(periods)[: len(time)]


def harmonic(hz, time, count=4):
    return sum(sine(n * hz, time) / n for n in range(1, count + 1))


def bell(hz, time):
    return np.sin(2 * np.pi * hz * time + 3 * np.exp(-4 * time) * sine(1.4 * hz, time))


def drum(time, rng):
    kick, snare = sine(50 + 90 * np.exp(-20 * time), time), rng.normal(0, 0.5, len(time))
    return (kick if rng.random() < 0.5 else snare) * np.exp(-25 * time)


def keypad(time, rng):
    """Synthesise the DTMF tone of a random telephone key."""
    low, high = rng.choice([697, 770, 852, 941]), rng.choice([1209, 1336, 1477])
    return (sine(low, time) + sine(high, time)) * (time < 0.15)


NON_SPEECH = {
    "Ticks": lambda rng: repeat(1, lambda t: rng.normal(0, 1, len(t)) * np.exp(-t / 0.002)),
    "Fast ticks": lambda rng: repeat(0.3, lambda t: sine(2500, t) * np.exp(-t / 0.004)),
    "Knocks": lambda rng: repeat(0.7, lambda t: harmonic(170, t, 3) * np.exp(-t / 0.02)),
    "Tones": lambda rng: repeat(1, lambda t: sine(rng.uniform(200, 2000), t) * (t < 0.5)),
    "Beeps at 440 Hz": lambda rng: repeat(0.5, lambda t: sine(440, t) * (t < 0.2)),
    "A keypad": lambda rng: repeat(0.3, lambda t: keypad(t, rng)),
    "A sweep": lambda rng: repeat(3, lambda t: sine(100 + 500 * t, t)),
    "A melody": lambda rng: repeat(0.4, lambda t: harmonic(pitch(rng), t) * np.exp(-5 * t)),
    "A low melody": lambda rng: repeat(
        0.3, lambda t: harmonic(pitch(rng, 110), t, 12) * np.hanning(len(t))
    ),
    "A guitar": lambda rng: repeat(0.35, lambda t: plucked(pitch(rng, 147), t, rng)),
    "Bells": lambda rng: repeat(0.6, lambda t: bell(pitch(rng, 330), t) * np.exp(-3 * t)),
    "A band": lambda rng: (
        repeat(0.25, lambda t: drum(t, rng))
        + repeat(1, lambda t: 0.2 * sum(harmonic(pitch(rng, 131), t, 8) for _ in range(3)))
        + repeat(0.5, lambda t: 0.5 * plucked(pitch(rng), t, rng))
    ),
    "Hum": lambda rng: hum(SECONDS, 0),
    "Wind": lambda rng: (
        noise(SECONDS, 0, rng, slope=2) * (1.2 + sine(0.4, TIME) * sine(0.07, TIME))
    ),
    "Rain": lambda rng: rng.standard_normal(len(TIME)) * (1 + 30 * (rng.random(len(TIME)) < 1e-3)),
}


def print_wer(name, recognizer, recordings, texts):
    """Transcribe the recordings, and print their WER as a row of the table."""
    transcripts = recognizer.transcribe_each(
        (samples.astype("float32") for samples in recordings), sample_rate=RATE
    )
    spelling = recognizer.head.spelling
    scores = ErrorRates(
        UtteranceScore("", spelling.reference(text), spelling.for_scoring(transcript.text))
        for text, transcript in zip(texts, transcripts, strict=True)
    )
    print(f"| {name} | {scores.wer:.1f}% |", flush=True)


def measure_speech(recognizer, utterances):
    """Print the table of WERs on the altered clips."""
    clips = [read_signal(utterance.audio).resample(RATE) for utterance in utterances]
    texts, rng = [utterance.text for utterance in utterances], np.random.default_rng(0)
    print("\n| Clips | WER |\n|---|---|")
    for name, alter in ALTERED.items():
        print_wer(name, recognizer, (alter(clip, rng) for clip in clips), texts)
    pairs = list(zip(clips[::2], clips[1::2], strict=False))
    joined = [f"{first} {second}" for first, second in zip(texts[::2], texts[1::2], strict=False)]
    for name, join in PAIRED.items():
        print_wer(name, recognizer, (join(*pair, rng) for pair in pairs), joined)


def measure_non_speech(recognizer):
    """Print the table of how many words are transcribed from each non-speech sound."""
    print("\n| 30 s of | Words, in silence | In faint hiss | In loud hiss |\n|---|---|---|---|")
    rng = np.random.default_rng(0)
    for name, make in NON_SPEECH.items():
        counts = []
        for decibels in (-np.inf, -70, -45):
            sound = make(rng)
            samples = 0.3 * sound / np.abs(sound).max() + noise(SECONDS, decibels, rng)
            counts.append(len(recognizer.transcribe(samples, sample_rate=RATE).words))
        print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", choices=["speech", "non-speech"])
    parser.add_argument("--corpus", default="an4")
    parser.add_argument("--split", default="test")
    parser.add_argument("--clips", type=int, default=200, help="the largest number of clips to use")
    parser.add_argument("--greedy", action="store_true")
    options = parser.parse_args()

    print_hardware()
    recognizer = sonant.load(options.model, greedy=options.greedy)
    if options.only != "non-speech":
        utterances = read_corpus(corpus(options.corpus), options.split).utterances
        measure_speech(recognizer, sample_utterances(utterances, None)[: options.clips])
    if options.only != "speech":
        measure_non_speech(recognizer)
