"""`sonant.tune`: giving a finished model a language model, and the weights for it."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sonant.console import Progress, log
from sonant.corpus.conversations import in_conversation
from sonant.corpus.options import Reading
from sonant.corpus.sentences import read_sentences
from sonant.corpus.splits import sample
from sonant.corpus.utterance import Utterance, warn_of
from sonant.errors import SonantError
from sonant.files import (
    Location,
    Locations,
    holds_tensors,
    listed,
    refuse_to_replace,
)
from sonant.lm.kneser_ney import NgramSettings, estimate
from sonant.locking import locked
from sonant.model.files import model_path
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.plugins import load_plugins
from sonant.recognition.decoding import language_of, search_like
from sonant.recognition.familiarity import note_tuning, split_for_tuning
from sonant.recognition.listening import listen
from sonant.recognition.model_file import load_model, save_model
from sonant.recognition.weighing import MAX_TUNING_SECONDS, Case, Tuner, is_needed, store
from sonant.search.base import Greedy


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


def tune(
    model: Location,
    data: Location,
    *,
    lm: Locations | None = None,
    lm_text: Locations = (),
    lexicon: Location | None = None,
    head: str | None = None,
    out: Location | None = None,
    reading: Reading | None = None,
    plugins: Locations = (),
) -> Tuning:
    """Find the decoding weights on validation data, and store them and the LM in the model.

    The LM is the ARPA file `lm`, or one made from `lm_text` and the training transcripts in
    `data`, or the model's own, or one made from those transcripts alone. `lm` may also
    name neural LMs.
    """
    texts = listed(lm_text)
    if texts and not all(map(holds_tensors, listed(lm))):
        raise SonantError("--lm and --lm-text each give the language model. Keep one.")
    if not (path := model_path(model) if out is None else Path(out).expanduser()):
        raise SonantError(f"{model} cannot be changed. Name a file for the tuned model with --out.")
    with locked(path):
        if out is not None:
            refuse_to_replace(path)
        load_plugins(plugins)
        return _tune(load_model(model), path, data, reading or Reading(), lm, texts, lexicon, head)


def _tune(
    loaded: Model,
    path: Path,
    data: Location,
    reading: Reading,
    lm: Locations | None,
    texts: Sequence[Location],
    lexicon: Location | None,
    head: str | None,
) -> Tuning:
    training, validation = split_for_tuning(loaded, data, reading)
    text_head = loaded.text_head(head)
    language = language_of(loaded, text_head, lm, lexicon)
    start = search_like(
        loaded.settings.search_for(text_head.name), text_head.settings.role, language
    )
    if not (texts or training or language.lm or start.runs_networks):
        raise SonantError(
            f"The model has no LM, and {data} has no training split to make one from. "
            "Add --lm-text TEXT or --lm FILE."
        )
    if texts or (training and not language.lm):
        written = (one.transcript(text_head.spelling.transcript) or "" for one in training)
        extra = read_sentences(texts, "train", Reading(encoding=reading.encoding))
        sentences = text_head.spelling.sentences(itertools.chain(written, extra))
        language = replace(language, lm=estimate(sentences, NgramSettings()).model, is_quiet=False)
    log.info("N-gram language model: %s", language.lm or "none")

    tuner = Tuner(loaded, text_head, language)
    tuner.cases += _cases(loaded, text_head, tuner, validation)
    if not any(case.reference for case in tuner.cases):
        raise SonantError(f"{data} has no audio with a transcript to tune on. Add some.")
    best = tuner.tune(start)
    greedy = tuner.score(Greedy())
    if is_kept := best.scores.wer <= greedy.scores.wer or is_needed(best.search):
        store(loaded, text_head, language, best.search)
        note_tuning(loaded, validation, best.scores)
        save_model(loaded, path, is_retuned=True)
    return Tuning(
        model=path if is_kept else None,
        greedy_wer=greedy.scores.wer,
        wer=best.scores.wer,
        utterances=len(tuner.cases),
        search=best.search.dump(),
        summary=tuner.describe(best.search),
    )


def _cases(
    model: Model, head: TextHead, tuner: Tuner, utterances: Sequence[Utterance]
) -> Iterable[Case]:
    head.expect(utterances)
    mixed = utterances if model.settings.conversation else sample(utterances, None)
    chosen = [one for one in mixed if head.reference(one) is not None]
    order, names = in_conversation(chosen, model.settings.conversation)
    chosen = [chosen[at] for at in order]
    results = listen(model, (one.audio for one in chosen), None, tuner.hear, names)
    problems, seconds = [], 0.0
    with Progress("Listening") as progress:
        for count, (utterance, heard) in enumerate(zip(chosen, results, strict=True), start=1):
            if isinstance(heard, SonantError):
                problems.append(utterance.problem(heard))
                continue
            yield Case(utterance.id, head.reference(utterance) or "", heard)
            progress.show(max(count / len(chosen), seconds / MAX_TUNING_SECONDS))
            if (seconds := seconds + heard.duration) >= MAX_TUNING_SECONDS:
                break
    warn_of(problems, "Utterances left out")
