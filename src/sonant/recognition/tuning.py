"""The LM and lexicon that `train` and `tune` store, kept clear of what must not be in a model.

`sonant.tune`: giving a finished model a language model, and the weights for it.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sonant.corpus.batch import conversation_order
from sonant.corpus.hashing import AudioHasher
from sonant.corpus.holdout import is_command_corpus
from sonant.corpus.inputs import is_corpus, match_readings, read_sentences
from sonant.corpus.options import Reading
from sonant.corpus.splits import sample_utterances
from sonant.corpus.utterance import Utterance, log_problems
from sonant.lm.leakage import LmTranscripts, remove_leaked_ngrams
from sonant.lm.ngram import NgramModel, NgramSettings
from sonant.model.file_format import find_model_file
from sonant.model.heads.base import TextHead
from sonant.model.io import load_model, save_model
from sonant.model.model import Model
from sonant.recognition.decoding import as_word_search, load_language
from sonant.recognition.inference import run_inference
from sonant.recognition.leakage import record_tuning, split_for_tuning
from sonant.recognition.weight_search import (
    MAX_TUNING_SECONDS,
    DecoderTuner,
    TuningExample,
    set_decoder,
)
from sonant.search.base import GreedySettings
from sonant.search.lexicon import SearchLexicon
from sonant.text.tokenizer import TextProcessor
from sonant.utils.console import ProgressBar, format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.files import (
    StrPath,
    StrPaths,
    as_path_list,
    file_lock,
    looks_like_model,
    require_new_path,
)
from sonant.utils.plugins import load_plugins


def collect_transcripts(
    spelling: TextProcessor, training: Iterable[Utterance], held_out: Iterable[Utterance]
) -> LmTranscripts:
    def sentences(utterances: Iterable[Utterance]) -> Iterator[list[str]]:
        lines = (utterance.transcript(spelling.transcript) or "" for utterance in utterances)
        return spelling.lm_sentences(lines)

    return LmTranscripts(sentences(training), sentences(held_out))


def estimate_lm(
    spelling: TextProcessor,
    transcripts: LmTranscripts,
    sources: Mapping[StrPath, Reading],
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
        spelling.lm_sentences(itertools.chain(*part)) for part in (corpora, texts)
    )
    lm, repeated_words = transcripts.train_lm(settings, other_transcripts, text, all_ngrams)
    if repeated_words:
        log.info(
            "%s words of the LM's text repeat the transcripts. Training sentences are counted "
            "once, and validation sentences are left out so that their score is honest.",
            f"{repeated_words:,}",
        )
    return lm


def remove_lm_leaks(
    language: SearchLexicon, transcripts: LmTranscripts, all_ngrams: bool
) -> SearchLexicon:
    """Take the transcripts out of an LM that was made elsewhere, if it was made from them."""
    if language.lm is None:
        return language
    lm, had_held_out, had_training = remove_leaked_ngrams(
        language.lm, language.lm_word_ids, transcripts, all_ngrams
    )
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


def remove_lexicon_leaks(
    language: SearchLexicon, transcripts: LmTranscripts, trained_words: Collection[str] = ()
) -> SearchLexicon:
    """Take the held-out words out of a word list or lexicon that was made from the corpus.
    `trained_words` stands in for the training text, where that is not at hand."""
    if not (transcripts.training_words or trained_words):
        return language
    leaked, explained = set[str](), {*language.lm_word_ids, *trained_words}
    if language.lexicon:
        leaked |= transcripts.leaked_words(language.lexicon, explained)
    if phones := language.phone_tokenizer:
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
        format_first_few(sorted(leaked)),
    )
    lexicon = language.lexicon
    if lexicon is not None:
        lexicon = {word: spellings for word, spellings in lexicon.items() if word not in leaked}
    units = phones.without_words(leaked) if phones else language.tokenizer
    return replace(language, tokenizer=units, lexicon=lexicon)


@dataclass(frozen=True)
class Tuning:
    """Rates are in percent, on the validation data."""

    model: Path | None
    """Where the LM and weights were stored. `None` if greedy decoding did better."""
    greedy_wer: float
    wer: float
    utterances: int
    search: dict[str, Any]
    summary: str
    """The settings that were tuned, in a line."""
    greedy_cer: float
    cer: float


def tune(
    model: StrPath,
    data: StrPath,
    *,
    lm: StrPaths | None = None,
    lm_text: StrPaths = (),
    lexicon: StrPath | None = None,
    all_ngrams: bool = False,
    head: str | None = None,
    out: StrPath | None = None,
    reading: Reading | None = None,
    plugins: StrPaths = (),
) -> Tuning:
    """Find the decoding weights on validation data, and store them and the LM in the model.

    The LM is the ARPA file `lm`, or one made from `lm_text` and the training transcripts in
    `data`, or the model's own, or one made from those transcripts alone. `lm` may also
    name neural LMs. N-grams that only one sentence of the transcripts has are left out, since
    they give that sentence away, unless `all_ngrams` is set.
    """
    texts = as_path_list(lm_text)
    if texts and not all(map(looks_like_model, as_path_list(lm))):
        raise SonantError("--lm and --lm-text each give the language model. Keep one.")
    if not (path := find_model_file(model) if out is None else Path(out).expanduser()):
        raise SonantError(f"{model} cannot be changed. Name a file for the tuned model with --out.")
    with file_lock(path):
        if out is not None:
            require_new_path(path)
        load_plugins(plugins)
        loaded, reading = load_model(model), reading or Reading()
        return _tune(loaded, path, data, reading, lm, texts, lexicon, head, all_ngrams)


def _tune(
    loaded: Model,
    path: Path,
    data: StrPath,
    reading: Reading,
    lm: StrPaths | None,
    texts: Sequence[StrPath],
    lexicon: StrPath | None,
    head: str | None,
    all_ngrams: bool,
) -> Tuning:
    hasher = AudioHasher()
    training, validation = split_for_tuning(loaded, data, reading, hasher)
    text_head = loaded.text_head(head)
    language = load_language(loaded, text_head, lm, lexicon, reading.encoding)
    start = as_word_search(
        loaded.settings.search_for(text_head.name), text_head.settings.role, language
    )
    if not (texts or training or language.lm or start.uses_networks):
        raise SonantError(
            f"The model has no LM, and {data} has no training split to make one from. "
            "Add --lm-text TEXT or --lm FILE."
        )
    transcripts = collect_transcripts(text_head.spelling, training, validation)
    sources = match_readings(texts, {data: reading}, Reading(encoding=reading.encoding))
    language = _prepare_lm(language, loaded, text_head, transcripts, sources, all_ngrams)
    language = remove_lexicon_leaks(language, transcripts, loaded.lm.words if loaded.lm else ())
    log.info("N-gram language model: %s", language.lm or "none")

    tuner = DecoderTuner(
        *(loaded, text_head, language),
        training_sentences=transcripts.sentence_counts,
        is_fixed_commands=is_command_corpus([*training, *validation]),
    )
    tuner.examples += _collect_examples(loaded, text_head, tuner, validation)
    if not any(case.reference for case in tuner.examples):
        raise SonantError(f"{data} has no audio with a transcript to tune on. Add some.")
    best = tuner.tune(start)
    greedy = tuner.evaluate(GreedySettings())
    if is_kept := bool(texts or lexicon) or tuner.is_worth_keeping(best):
        set_decoder(loaded, text_head, language, best.search)
        record_tuning(loaded, hasher(validation), best.scores)
        save_model(loaded, path, is_retuned=True)
    return Tuning(
        model=path if is_kept else None,
        greedy_wer=greedy.scores.wer,
        wer=best.scores.wer,
        utterances=len(tuner.examples),
        search=best.search.dump(),
        summary=tuner.describe(best.search),
        greedy_cer=greedy.scores.cer,
        cer=best.scores.cer,
    )


def _prepare_lm(
    language: SearchLexicon,
    model: Model,
    head: TextHead,
    transcripts: LmTranscripts,
    texts: Mapping[StrPath, Reading],
    all_ngrams: bool,
) -> SearchLexicon:
    """With an LM that is made now, or with the one that it has, less the transcripts in that."""
    lm, words = language.lm, transcripts.training_words
    is_private = lm is not None and lm is model.lm and lm.transcript_ngrams == "shared"
    if is_private and all_ngrams and not texts:
        if not words.issuperset(language.lm_word_ids):
            raise SonantError(
                "--all-ngrams makes the LM again, but it has words that these training "
                "transcripts lack. Add the text that it was made from, with --lm-text."
            )
        lm = None
    if texts or (words and not lm):
        lm = estimate_lm(head.spelling, transcripts, texts, NgramSettings(), all_ngrams)
        return replace(language, lm=lm, is_quiet=False)
    return language if is_private else remove_lm_leaks(language, transcripts, all_ngrams)


def _collect_examples(
    model: Model, head: TextHead, tuner: DecoderTuner, utterances: Sequence[Utterance]
) -> Iterable[TuningExample]:
    head.prepare_targets(utterances)
    mixed = utterances if model.settings.conversation_label else sample_utterances(utterances, None)
    chosen = [one for one in mixed if head.reference(one) is not None]
    order, names = conversation_order(chosen, model.settings.conversation_label)
    chosen = [chosen[at] for at in order]
    results = run_inference(model, (one.audio for one in chosen), None, tuner.add_batch, names)
    problems, seconds = [], 0.0
    with ProgressBar("Listening") as progress:
        for count, (utterance, heard) in enumerate(zip(chosen, results, strict=True), start=1):
            if isinstance(heard, SonantError):
                problems.append(utterance.problem(heard))
                continue
            yield TuningExample(utterance.id, head.reference(utterance) or "", heard)
            progress.update(max(count / len(chosen), seconds / MAX_TUNING_SECONDS))
            if (seconds := seconds + heard.duration) >= MAX_TUNING_SECONDS:
                break
    log_problems(problems, "Utterances left out")
