"""Training on synthetic sounds with empty transcripts."""

import numpy as np
import pytest

import sonant
from sonant.audio.augment import FeatureAxes
from sonant.audio.non_speech import NonSpeech, synthesize_non_speech
from sonant.corpus.batch import BatchSettings
from sonant.training.autoconfig import resolve, sizing
from sonant.training.data.loader import BatchLoader, NonSpeechBank
from sonant.training.data.sampler import BucketingSampler
from tests.helpers import clocks, events, example, recipe, speak, tiny_pretrained, train, utterance

OFTEN = {"augment.non_speech.probability": 0.5}


@pytest.mark.parametrize("rate", [1000, 8000, 44_100])
def test_synthetic_sounds_are_valid_audio_at_any_rate(rate):
    for seed in range(40):
        samples = synthesize_non_speech(0.4, rate, np.random.default_rng(seed))
        assert len(samples) == 0.4 * rate and np.abs(samples).max() < 1


def make_loader(probability, rows=slice(None)):
    examples = [example(f"u{index}", 50 + index, {"ctc": [1]}) for index in range(40)]
    sampler = BucketingSampler([ex.seconds for ex in examples], BatchSettings(utterances=20), 0)
    bank = NonSpeechBank(lambda audio: example("", int(100 * audio.seconds), {"ctc": []}), 1000, 9)
    augment = {"non_speech": NonSpeech(probability=probability, warmup=0)}
    axes = FeatureAxes(0.01, None)
    return BatchLoader(examples, sampler, augment, axes, 0, rows=rows, non_speech=bank)


def test_sounds_are_added_without_changing_or_padding_the_utterances():
    plain, mixed = (make_loader(probability).next_batch(clocks(1)) for probability in (0, 0.5))
    assert mixed.inputs[:20].equal(plain.inputs) and 4 < len(mixed.examples) - 20 < 16
    assert [len(target) for target in mixed.targets("ctc")][19:21] == [1, 0]
    assert len(mixed.seeds) == len(mixed.lengths) == len(mixed.examples)


def test_sounds_follow_from_the_position_however_workers_share_a_batch():
    def sums(*batches):
        return sorted(x for batch in batches for x in batch.inputs.abs().sum(dim=(1, 2)).tolist())

    unbroken = make_loader(0.5)
    last = [unbroken.next_batch(clocks(1)) for _ in range(4)][-1]
    halves = [make_loader(0.5, slice(first, None, 2)).batch_at(3, clocks(1)) for first in (0, 1)]
    assert sums(*halves) == pytest.approx(sums(last))


def test_the_plan_normalises_by_speech_and_adds_sounds_to_all_but_the_shortest_runs():
    def probability(updates):
        base = recipe({"budget.updates": updates})
        return base.with_defaults(sizing.size_defaults(base, [3.0] * 500, None)).augment[
            "non_speech"
        ]

    assert probability(300).probability == 0 < probability(1000).probability
    for preset, expected in (("ctc", "speech"), ("streaming", "running")):
        base = recipe(preset=preset)
        planned = base.with_defaults(resolve.corpus_defaults(base, [utterance("a")]))
        assert planned.model.frontend.normalise == expected


def test_a_model_learns_to_ignore_other_sounds_and_still_recognises_its_own_tones(corpus, tmp_path):
    recognizer = sonant.load(train(corpus, tmp_path, OFTEN, updates=400))
    time, rng = np.arange(8000) / 16_000, np.random.default_rng(0)
    clap = rng.normal(0, 0.2, len(time)) * np.exp(-time / 0.03)
    notes = [(hz * time % 1 - 0.5) * np.exp(-4 * time) for hz in (220, 277, 330, 247)]
    for sound in (np.tile(clap, 20), np.tile(np.concatenate(notes), 5)):
        samples = sound + rng.normal(0, 0.003, len(sound))
        assert recognizer.transcribe(samples, sample_rate=16_000).text == ""
    speech = speak("cad a bad")
    for gain, pause in ((1, 0), (1e-4, 0), (1, 0.02)):
        hiss = rng.normal(0, pause, 20 * 16_000)
        samples = gain * np.concatenate([hiss, speech, hiss])
        assert recognizer.transcribe(samples, sample_rate=16_000).text == "cad a bad"


def audio_seconds(corpus, out, settings, **options):
    lines = events(train(corpus, out, settings, updates=3, **options), "train")
    assert all(np.isfinite(line["losses"]["total"]) for line in lines)
    return sum(line["audio_seconds"] for line in lines)


@pytest.mark.parametrize("preset", ["hybrid", "transducer", "wav2letter", "pretrained"])
def test_other_models_learn_from_the_sounds_too(preset, corpus, tmp_path):
    settings, options = {"lm.enabled": False}, {"preset": preset}
    if preset == "pretrained":
        tiny_pretrained(tmp_path / "hub")
        settings |= {"init.train_layers": 1, "model.encoder.width": 16}
        options = {"init": f"hf:{tmp_path / 'hub'}"}
    settings["augment.non_speech.warmup"] = 0
    without = audio_seconds(corpus, tmp_path / "a", settings, **options)
    assert audio_seconds(corpus, tmp_path / "b", settings | OFTEN, **options) > 1.1 * without
