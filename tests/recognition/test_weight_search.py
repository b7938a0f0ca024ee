"""The tuner, on emissions of an invented language whose words are a stem and suffixes."""

import itertools
import math

import numpy as np
import pytest

from sonant.audio.io import AudioSpan
from sonant.corpus.utterance import Utterance
from sonant.lm.leakage import LmTranscripts
from sonant.lm.ngram import NgramSettings
from sonant.model.model import Model, ModelSettings
from sonant.recognition.inference import SegmentOutputs
from sonant.recognition.weight_search import DecoderTuner
from sonant.search.base import GreedySettings
from sonant.search.beam import BeamSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Emissions, FrameScores
from tests.helpers import posteriors, random_sentences

SYMBOLS = " aiklmnptuy"
STEMS = ["".join(parts) for parts in itertools.product("klmnpt", "aiu", "klmnpt", "aiu")]
SUFFIXES = ["", "kuna", "pak", "manta", "ta", "yuk"]
WORDS = [stem + suffix for stem in STEMS[::3] for suffix in SUFFIXES]
WORDS = np.random.default_rng(0).permutation(WORDS).tolist()


def noisy_log_probs(text, rng, noise):
    classes = [*SYMBOLS, "_"]
    path = [classes.index(symbol) for letter in text for symbol in (letter, "_")]
    logits = rng.normal(0, noise, (len(path), len(classes)))
    logits[range(len(path)), path] += 6
    logits[1::2, -1] += 6
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype("float32")


def tuner_for(training, validation, noise=2.0, frames=None, seconds=math.inf, **options):
    document = {"encoder": {"kind": "lean", "width": 16, "layers": 1}, "heads": {"ctc": "ctc"}}
    model = Model(ModelSettings.parse(document), {"ctc": {"symbols": list(SYMBOLS)}})
    head, rng = model.text_head(), np.random.default_rng(len(validation))
    texts = list(map(" ".join, validation))
    frames = frames or [noisy_log_probs(text, rng, noise) for text in texts]
    head.scorer = lambda taps: FrameScores(list(map(Emissions, frames)))
    transcripts = LmTranscripts(training, validation)
    language = SearchLexicon(
        head.units, head.spelling.policy, transcripts.train_lm(NgramSettings())[0]
    )
    options.setdefault("training_sentences", transcripts.sentence_counts)
    tuner = DecoderTuner(model, head, language, seconds, **options)
    for text, number in zip(texts, tuner.add_batch({}, [9.0] * len(texts)), strict=True):
        utterance = Utterance(str(number), AudioSpan.of(b""), text)
        tuner.add_utterance(utterance, SegmentOutputs(9.0, [(0.0, 9.0)], [number]))
    return tuner


def sentences(count, seed, words=WORDS):
    return random_sentences(count, words, seed, longest=6)


TRAINING = sentences(60, 0)


@pytest.mark.parametrize("seconds", [0, math.inf])
@pytest.mark.parametrize("count", [3, 20])
def test_with_little_data_or_time_new_sentences_get_fewer_wrong_letters_than_greedily(
    count, seconds
):
    tuner = tuner_for(TRAINING, sentences(count, 1), seconds=seconds)
    search, test = tuner.tune(BeamSettings()).best.search, tuner_for(TRAINING, sentences(60, 2))
    assert search.vocabulary == "open"
    assert test.evaluate(search).scores.cer < test.evaluate(GreedySettings()).scores.cer
    assert seconds or len(tuner.trials) <= 5


def test_the_spelling_model_writes_new_words_better_than_a_flat_cost_does():
    known = set(itertools.chain(*TRAINING))
    tuner = tuner_for(TRAINING, sentences(40, 3, [word for word in WORDS if word not in known]))
    flat = min(
        tuner.evaluate(BeamSettings(lm_weight=weight)).scores.cer for weight in (0, 0.5, 1.2)
    )
    assert tuner.evaluate(BeamSettings(spelling="ngram")).scores.cer < 0.8 * flat


@pytest.mark.parametrize("options", [{}, {"training_sentences": ()}])
def test_validation_that_repeats_training_sentences_closes_nothing(options):
    training = [words.tolist() for words in np.random.default_rng(0).choice(WORDS, (60, 4))]
    search = tuner_for(training, training[:30], **options).tune(BeamSettings()).best.search
    assert (search.vocabulary, search.unknown_score) == ("open", 0)


def test_new_sentences_of_known_words_close_the_vocabulary_and_a_tie_keeps_the_lm():
    few = WORDS[:8]
    tuner = tuner_for(sentences(80, 0, few), sentences(40, 1, few), noise=0.1)
    best, greedy, is_kept, _ = tuner.tune(BeamSettings())
    assert (best.edit_cost, greedy.edit_cost) == (0, 0)
    assert (best.search.vocabulary, is_kept) == ("closed", True)
    too_few = tuner_for(sentences(80, 0, few), sentences(4, 1, few), noise=0.1)
    assert too_few.tune(BeamSettings()).best.search.vocabulary == "open"


def test_fixed_commands_close_it_though_no_sentence_is_new():
    commands = [[word] for word in WORDS[:10]]
    tuner = tuner_for(commands * 9, commands, noise=0.1, is_fixed_commands=True)
    assert tuner.tune(BeamSettings()).best.search.vocabulary == "closed"


def test_an_lm_that_misleads_is_given_little_weight_even_with_no_time():
    doubtful = [{"y": 0.7, "a": 0.3}, "_"]
    frames = [posteriors(SYMBOLS, "k", *doubtful, "n", *doubtful)] * 3
    tuner = tuner_for([["kana"]] * 5, [["kyny"]] * 3, frames=frames, seconds=0)
    best = tuner.tune(BeamSettings()).best
    assert (best.scores.cer, 0 < best.search.lm_weight < 1) == (0, True)
