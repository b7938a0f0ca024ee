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
from sonant.text.characters import split_words
from tests.helpers import posteriors, random_sentences
from tests.lm import test_characters as invented

SYMBOLS = " aiklmnptuy"
STEMS = ["".join(parts) for parts in itertools.product("klmnpt", "aiu", "klmnpt", "aiu")]
SUFFIXES = ["", "kuna", "pak", "manta", "ta", "yuk"]
WORDS = [stem + suffix for stem in STEMS[::3] for suffix in SUFFIXES]
WORDS = np.random.default_rng(0).permutation(WORDS).tolist()


def noisy_log_probs(text, rng, noise, symbols=SYMBOLS):
    classes = [*symbols, "_"]
    path = [classes.index(symbol) for letter in text for symbol in (letter, "_")]
    logits = rng.normal(0, noise, (len(path), len(classes)))
    logits[range(len(path)), path] += 6
    logits[1::2, -1] += 6
    return (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype("float32")


def tuner_for(
    training,
    validation,
    noise=2.0,
    frames=None,
    seconds=math.inf,
    *,
    symbols=SYMBOLS,
    space=" ",
    has_char_lm=False,
    crf_noise=None,
    **options,
):
    document = {"encoder": {"kind": "lean", "width": 16, "layers": 1}, "heads": {"ctc": "ctc"}}
    if crf_noise:
        document["heads"]["ctc"] = {"kind": "ctc", "crf_weight": 0.5}
    model = Model(ModelSettings.parse(document), {"ctc": {"symbols": list(symbols)}})
    head, rng = model.text_head(), np.random.default_rng(len(validation))
    texts = list(map(space.join, validation))
    frames = frames or [noisy_log_probs(text, rng, noise, symbols) for text in texts]
    emissions = [
        Emissions(plain, lm_frames=crf_noise and noisy_log_probs(text, rng, crf_noise, symbols))
        for plain, text in zip(frames, texts, strict=True)
    ]
    head.scorer = lambda taps: FrameScores(emissions)
    transcripts = LmTranscripts(
        *([split_words(space.join(words)) for words in part] for part in (training, validation))
    )
    lm, _, tokens = transcripts.train_lm(NgramSettings())
    language = SearchLexicon(head.units, head.spelling.policy, lm)
    if has_char_lm:
        language = language.with_char_lm(transcripts.indexer.words, tokens)
        assert language.char_lm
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
    assert (search.vocabulary, search.oov_penalty) == ("open", 0)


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


LANGUAGES = {
    "suffixes": (invented.WORDS, " "),
    "tones": (invented.SYLLABLES, " "),
    "no spaces": (
        ["".join(word) for word in np.random.default_rng(0).choice(invented.THAI, (200, 3))],
        "",
    ),
}


def char_lm_tuner(language, count, seed, **options):
    words, space = LANGUAGES[language]
    symbols = sorted({" ", *"".join(words)})
    training, validation = sentences(150, 0, words), sentences(count, seed, words)
    options |= {"symbols": symbols, "space": space, "has_char_lm": True}
    return tuner_for(training, validation, **options)


@pytest.mark.parametrize("language", LANGUAGES)
def test_with_a_character_lm_a_few_sentences_are_enough_to_keep_the_gain(language):
    best, _, is_kept, _ = char_lm_tuner(language, 4, seed=1).tune(BeamSettings())
    test = char_lm_tuner(language, 40, seed=2)
    assert (is_kept, best.search.lm_weight > 1.5) == (True, True)
    assert test.evaluate(best.search).scores.cer < 0.7 * test.evaluate(GreedySettings()).scores.cer
    assert (best.search.space_temperature == 1) == (language == "no spaces")


def test_the_first_weights_are_left_only_if_several_utterances_agree():
    """The head is so sure of a wrong letter that the first weights just fail to correct it."""
    start = char_lm_tuner("suffixes", 1, seed=1, seconds=0).tune(BeamSettings()).best.search
    training, symbols = sentences(150, 0, invented.WORDS), " aiklmnptu"
    word = next(word for word in itertools.chain(*training) if word.endswith("manta"))

    def tuner_with(margin, count):
        doubt = {"i": 1, "a": math.exp(-margin)}
        frames = [posteriors(symbols, *word[:-4], doubt, *"nta", floor=1e-20)] * count
        options = {"symbols": symbols, "has_char_lm": True}
        return tuner_for(training, [[word]] * count, frames=frames, **options)

    margin = next(m for m in range(1, 30) if tuner_with(m, 1).evaluate(start).edit_cost)
    once, often = (tuner_with(margin, count).tune(BeamSettings()).best for count in (1, 5))
    assert (once.search, once.edit_cost > 0) == (start, True)
    assert (often.search != start, often.edit_cost) == (True, 0)


def test_a_character_lm_that_misleads_is_given_little_weight_even_with_no_time():
    symbols, doubtful = " aiklmnptu", {"t": 0.7, "a": 0.3}
    frames = [posteriors(symbols, *"kalikun", doubtful)] * 3
    options = {"frames": frames, "seconds": 0, "symbols": symbols, "has_char_lm": True}
    tuner = tuner_for(sentences(150, 0, invented.WORDS), [["kalikunt"]] * 3, **options)
    best = tuner.tune(BeamSettings()).best
    assert (best.scores.cer, best.search.lm_weight < 1.2) == (0, True)


@pytest.mark.parametrize(("crf_noise", "share"), [(1.0, 1), (3.5, 0)])
def test_the_scores_of_ctc_crf_are_used_unless_the_plain_ones_are_clearly_better(crf_noise, share):
    tuner = tuner_for(TRAINING, sentences(20, 1), seconds=0, crf_noise=crf_noise)
    assert tuner.tune(BeamSettings()).best.search.crf_share == share
