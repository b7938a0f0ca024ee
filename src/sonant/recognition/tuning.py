"""`sonant.tune`: giving a trained model an n-gram LM, a lexicon and tuned decoding weights.

The functions that build and store the LM and lexicon serve `train` too. They keep out the
validation sentences, which would flatter the score, and any n-gram that would give a training
sentence away. The weights are found by `weight_search.DecoderTuner`.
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
from sonant.lm.ngram import NgramSettings
from sonant.model.encoders.fused import use_fused_kernels
from sonant.model.file_format import find_model_file
from sonant.model.heads.base import TextHead
from sonant.model.heads.lm import LmHead
from sonant.model.io import load_model, save_model
from sonant.model.model import Model
from sonant.recognition.decoding import load_language
from sonant.recognition.inference import run_inference
from sonant.recognition.leakage import record_tuning, split_for_tuning
from sonant.recognition.punctuation import retune_punctuator
from sonant.recognition.weight_search import MAX_TUNING_SECONDS, DecoderTuner
from sonant.search.base import SearchSettings
from sonant.search.lexicon import SearchLexicon
from sonant.utils import files
from sonant.utils.console import ProgressBar, format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.files import StrPath, StrPaths
from sonant.utils.plugins import load_plugins


@dataclass(frozen=True)
class Tuning:
    """What `sonant.tune` found. Rates are in percent, on the validation data."""

    model: Path | None
    """The file that the LM and weights were stored in, or `None` if greedy decoding did better and
    there were no new capitals or punctuation to store."""
    greedy_wer: float
    wer: float
    utterances: int
    search: dict[str, Any]
    """All the settings of the tuned search."""
    summary: str
    """The settings that were tuned, in one line."""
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
    they give that sentence away, unless `all_ngrams` is set. The model's file is rewritten, unless
    `out` names a new one. Capitals and punctuation are learned from the same text.
    """
    texts, reading = files.as_path_list(lm_text), reading or Reading()
    if texts and not all(map(files.looks_like_model, files.as_path_list(lm))):
        raise SonantError("--lm and --lm-text each give the language model. Keep one.")
    path = find_model_file(model) if out is None else Path(out).expanduser()
    if not path:
        raise SonantError(f"{model} cannot be changed. Name a file for the tuned model with --out.")
    with files.file_lock(path):
        if out is not None:
            files.require_new_path(path)
        load_plugins(plugins)
        network, hasher = load_model(model), AudioHasher()
        training, validation = split_for_tuning(network, data, reading, hasher)
        text_head = network.text_head(head)

        language = load_language(network, text_head, lm, lexicon, reading.encoding)
        stored_search = network.settings.search_for(text_head.name)
        start = text_head.settings.resolve_search(stored_search, language)
        if not (texts or training or language.lm or start.uses_networks):
            raise SonantError(
                f"The model has no LM, and {data} has no training split to make one from. "
                "Add --lm-text TEXT or --lm FILE."
            )
        transcripts = collect_transcripts(text_head, training, validation)
        sources = match_readings(texts, {data: reading}, Reading(encoding=reading.encoding))
        language = _prepare_lm(language, network, text_head, transcripts, sources, all_ngrams)
        trained_words = network.lm.words if network.lm else ()
        language = remove_lexicon_leaks(language, transcripts, trained_words)
        log.info("N-gram language model: %s", language.lm or "none")

        tuner = DecoderTuner(
            *(network, text_head, language),
            training_sentences=transcripts.sentence_counts,
            is_fixed_commands=is_command_corpus([*training, *validation]),
        )
        _add_validation_audio(tuner, network, text_head, validation)
        if not any(map(text_head.reference, tuner.utterances)):
            raise SonantError(f"{data} has no audio with a transcript to tune on. Add some.")
        best, greedy, is_kept, summary = tuner.tune(start, always_keep=bool(texts or lexicon))
        if is_kept:
            set_decoder(network, text_head, language, best.search)
            record_tuning(network, hasher(validation), best.scores)
        # Saving an LM or lexicon that has not been screened would pass it off as safe to share.
        can_save = is_kept or language.lm is network.lm or not (network.lm or network.lexicon)
        is_taught = can_save and retune_punctuator(network, training, sources, validation)
        is_changed = is_kept or is_taught
        if is_changed:
            save_model(network, path, is_retuned=True)
        if is_changed and not is_kept:
            log.warning("The LM does not help, so only capitals and punctuation were stored.")
    return Tuning(
        model=path if is_changed else None,
        greedy_wer=greedy.scores.wer,
        wer=best.scores.wer,
        utterances=len(tuner.utterances),
        search=best.search.dump(),
        summary=summary,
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
    """Give `language` a newly estimated LM, or take the transcripts out of the one that it has."""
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
        language = replace(language, is_quiet=False)
        return estimate_lm(language, head, transcripts, texts, NgramSettings(), all_ngrams)
    if not is_private:
        language = remove_lm_leaks(language, transcripts, all_ngrams)
    return add_char_lm(language, transcripts)


def _add_validation_audio(
    tuner: DecoderTuner, model: Model, head: TextHead, utterances: Sequence[Utterance]
) -> None:
    """Run the model on a sample of the utterances, or on whole conversations, for the tuner."""
    use_fused_kernels(model)
    head.prepare_targets(utterances)
    label = model.settings.conversation_label
    utterances = utterances if label else sample_utterances(utterances, None)
    utterances = [utt for utt in utterances if head.reference(utt) is not None]
    order, names = conversation_order(utterances, label)
    utterances = [utterances[i] for i in order]
    results = run_inference(model, (utt.audio for utt in utterances), None, tuner.add_batch, names)
    problems, seconds = [], 0.0
    with ProgressBar("Running the model") as progress:
        for count, (utt, result) in enumerate(zip(utterances, results, strict=True), start=1):
            if isinstance(result, SonantError):
                problems.append(utt.problem(result))
                continue
            tuner.add_utterance(utt, result)
            progress.update(max(count / len(utterances), seconds / MAX_TUNING_SECONDS))
            seconds += result.duration
            if seconds >= MAX_TUNING_SECONDS:
                break
    log_problems(problems, "Utterances left out")


def collect_transcripts(
    head: TextHead, training: Iterable[Utterance], held_out: Iterable[Utterance]
) -> LmTranscripts:
    """Return the training and held-out transcripts, as the words that an LM would count."""

    def sentences(utterances: Iterable[Utterance]) -> Iterator[list[str]]:
        texts = (utt.transcript(head.spelling.transcript) or "" for utt in utterances)
        return head.spelling.lm_sentences(texts)

    return LmTranscripts(sentences(training), sentences(held_out))


def estimate_lm(
    language: SearchLexicon,
    head: TextHead,
    transcripts: LmTranscripts,
    sources: Mapping[StrPath, Reading],
    settings: NgramSettings,
    all_ngrams: bool,
) -> SearchLexicon:
    """Give `language` an n-gram LM of the training transcripts and the texts in `sources`.

    A corpus's sentences are transcripts too, and are kept as private as the training transcripts.
    """
    corpora, text_files = list[Iterator[str]](), list[Iterator[str]]()
    for source, reading in sources.items():
        lines = read_sentences([source], "train", reading)
        (corpora if is_corpus(source, reading) else text_files).append(lines)
    other_transcripts = head.spelling.lm_sentences(itertools.chain(*corpora))
    text = head.spelling.lm_sentences(itertools.chain(*text_files))
    lm, num_repeated, tokens = transcripts.train_lm(settings, other_transcripts, text, all_ngrams)
    if num_repeated:
        log.info(
            f"{num_repeated:,} words of the LM's text repeat the transcripts. Training sentences "
            "are counted once, and validation sentences are left out so that their score is honest."
        )
    return replace(language, lm=lm).with_char_lm(transcripts.indexer.words, tokens)


def add_char_lm(language: SearchLexicon, transcripts: LmTranscripts) -> SearchLexicon:
    """Give an n-gram LM that has no character LM one of the training transcripts."""
    if language.lm and language.lm.characters:
        return language
    return language.with_char_lm(transcripts.indexer.words, transcripts.training)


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
    """Take the held-out words out of a word list or lexicon, if it was made from the corpus.

    `trained_words` stands in for the training text, where that is not at hand.
    """
    if not (transcripts.training_words or trained_words):
        return language
    lexicon, phones = language.lexicon, language.phone_tokenizer
    leaked, known = set[str](), {*language.lm_word_ids, *trained_words}
    if lexicon:
        leaked |= transcripts.leaked_words(lexicon, known)
    if phones:
        leaked |= transcripts.leaked_words(phones.lexicon, known)
        leaked |= transcripts.new_words & (phones.guessed.keys() - known)
    if not leaked:
        return language
    log.warning(
        "The lexicon seems to be made from the corpus, since it has the words that only the "
        "validation data uses. New recordings will have words that it lacks, so to keep the score "
        f"honest these are left out of the model ({len(leaked):,}): %s. To decode with them, give "
        "transcribe the same --lexicon.",
        format_first_few(sorted(leaked)),
    )
    if lexicon is not None:
        lexicon = {word: spellings for word, spellings in lexicon.items() if word not in leaked}
    tokenizer = phones.without_words(leaked) if phones else language.tokenizer
    return replace(language, tokenizer=tokenizer, lexicon=lexicon)


def set_decoder(
    model: Model, head: TextHead, language: SearchLexicon, search: SearchSettings
) -> None:
    """Store the head, search, LMs and lexicon in `model`, as its default way to decode."""
    decode = model.settings.decode.model_copy(update={"head": head.name, "search": search})
    model.settings = model.settings.model_copy(update={"decode": decode})
    model.lm = language.lm
    # A list in the order in which its words were first said would spell out the sentences.
    model.lexicon = language.lexicon and dict(sorted(language.lexicon.items()))
    model.neural_lms = [lm for lm in language.neural_lms if isinstance(lm, LmHead)]
    set_pronunciations(model, head, language)


def set_pronunciations(model: Model, head: TextHead, language: SearchLexicon) -> None:
    """Store a pronunciation for every word of `language`, in each head that has `head`'s lexicon.

    Greedy decoding and alignment then know the words too. Only a model of phones is affected.
    """
    if not (phones := language.phone_tokenizer):
        return
    phones.update_lexicon(language.lexicon or {})
    phones.add_words([*language.lm_word_ids, *(language.lexicon or ())])
    old_inventory = model.inventories[head.name]
    for name, inventory in model.inventories.items():
        if inventory == old_inventory:
            model.inventories[name] = phones.state()
