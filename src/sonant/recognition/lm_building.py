"""The LM and lexicon that `train` and `tune` store, kept clear of what must not be in a model."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from sonant.console import log, some_of
from sonant.corpus.options import Reading
from sonant.corpus.sentences import is_corpus, read_sentences
from sonant.corpus.utterance import Utterance
from sonant.files import Location
from sonant.lm.kneser_ney import NgramSettings
from sonant.lm.ngram import NgramModel
from sonant.lm.screening import screen
from sonant.lm.transcripts import Transcripts
from sonant.search.language import Language
from sonant.text.units import Spelling


def transcripts_of(
    spelling: Spelling, training: Iterable[Utterance], held_out: Iterable[Utterance]
) -> Transcripts:
    def sentences(utterances: Iterable[Utterance]) -> Iterator[list[str]]:
        lines = (utterance.transcript(spelling.transcript) or "" for utterance in utterances)
        return spelling.sentences(lines)

    return Transcripts(sentences(training), sentences(held_out))


def estimate_lm(
    spelling: Spelling,
    transcripts: Transcripts,
    sources: Mapping[Location, Reading],
    settings: NgramSettings,
    all_ngrams: bool,
) -> NgramModel:
    """Estimate an LM from the training transcripts and from `sources`, which are text files or
    corpora. A corpus's sentences are transcripts too, and are kept as private as the others."""
    corpora, texts = list[Iterator[str]](), list[Iterator[str]]()
    for source, reading in sources.items():
        lines = read_sentences([source], "train", reading)
        (corpora if is_corpus(source, reading) else texts).append(lines)
    other_transcripts, text = (
        spelling.sentences(itertools.chain(*part)) for part in (corpora, texts)
    )
    lm, repeated_words = transcripts.estimate(settings, other_transcripts, text, all_ngrams)
    if repeated_words:
        log.info(
            "%s words of the LM's text repeat the transcripts. Training sentences are counted "
            "once, and validation sentences are left out so that their score is honest.",
            f"{repeated_words:,}",
        )
    return lm


def screen_lm(language: Language, transcripts: Transcripts, all_ngrams: bool) -> Language:
    """Take the transcripts out of an LM that was made elsewhere, if it was made from them."""
    if language.lm is None:
        return language
    lm, had_held_out, had_training = screen(language.lm, language.lm_words, transcripts, all_ngrams)
    if had_held_out:
        log.warning(
            "The LM was made from text that includes the validation sentences, which would "
            "flatter the score. The words and n-grams that it has only from them are left out."
        )
    if had_training:
        log.info(
            "The LM was made from the transcripts. So that the model cannot give them away, "
            "the n-grams that only one of their sentences has are left out."
        )
    return language if lm is language.lm else replace(language, lm=lm)


def screen_lexicons(
    language: Language, transcripts: Transcripts, trained_words: Collection[str] = ()
) -> Language:
    """Take the held-out words out of a word list or lexicon that was made from the corpus.
    `trained_words` stands in for the training text, where that is not at hand."""
    if not (transcripts.training_words or trained_words):
        return language
    leaked, explained = set[str](), {*language.lm_words, *trained_words}
    if language.lexicon:
        leaked |= transcripts.leaked_words(language.lexicon, explained)
    if phones := language.pronouncer:
        leaked |= transcripts.leaked_words(phones.lexicon, explained)
        leaked |= transcripts.new_words & phones.guessed.keys() - explained
    if not leaked:
        return language
    log.warning(
        "The lexicon seems to be made from the corpus, since it has the words that only the "
        "validation data uses. New recordings will have words that it lacks, so to keep the score "
        "honest these are left out of the model (%s): %s. To decode with them, give transcribe "
        "the same --lexicon.",
        f"{len(leaked):,}",
        some_of(sorted(leaked)),
    )
    lexicon = language.lexicon
    if lexicon is not None:
        lexicon = {word: spellings for word, spellings in lexicon.items() if word not in leaked}
    units = phones.without(leaked) if phones else language.units
    return replace(language, units=units, lexicon=lexicon)
