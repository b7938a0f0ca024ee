"""A run's language model: made before training, so that mistakes show at once, and tuned after."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from sonant.corpus.batch import Example
from sonant.corpus.holdout import is_command_corpus
from sonant.corpus.inputs import match_readings
from sonant.corpus.options import Reading
from sonant.corpus.utterance import Utterance
from sonant.lm.leakage import LmTranscripts
from sonant.model.batched_inference import run_inference
from sonant.model.heads.base import TextHead
from sonant.model.heads.lm import NeuralLmFile
from sonant.model.model import Model
from sonant.recognition.decoding import TranscriptDecoder, as_word_search
from sonant.recognition.inference import SegmentOutputs
from sonant.recognition.tuning import (
    collect_transcripts,
    estimate_lm,
    remove_lexicon_leaks,
    remove_lm_leaks,
)
from sonant.recognition.weight_search import (
    MAX_TUNING_SECONDS,
    DecoderTuner,
    TuningExample,
    set_decoder,
    set_pronunciations,
)
from sonant.search.base import GreedySettings, SearchSettings
from sonant.search.joint import JointSettings
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import FrameScores, Scorer, ScorerSet, SequenceScorer, TransducerScorer
from sonant.training.config.schema import Recipe
from sonant.training.run_dir import Run
from sonant.utils.console import format_first_few, log
from sonant.utils.files import atomic_write
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import SettingError

_TUNING_RTF = 0.03  # The seconds that tuning may take, with a budget of minutes,
_MAX_TUNING_FRACTION = 0.05  # and its most, as a share of them.
_NEURAL_TUNING_COST = 4


class DecodingSetup:
    """How the main head is to decode."""

    def __init__(
        self,
        recipe: Recipe,
        model: Model,
        training: Sequence[Utterance],
        valid: Sequence[Example],
        held_out: Iterable[Utterance],
        is_training_data: bool,
    ) -> None:
        """The search is tuned on `valid`. Its text is kept out of the LM and the lexicon, and so
        is that of any other validation utterances, which are `held_out`. `is_training_data` says
        that the corpus was too small for `valid` to be held out."""
        self._recipe, self._head = recipe, model.text_head()
        self._valid = _sample_by_duration(valid, MAX_TUNING_SECONDS)
        example = self._example_scorer(model)
        is_searchable = isinstance(
            ScorerSet.wrap(example).main, FrameScores | SequenceScorer | TransducerScorer
        )
        if not is_searchable and not recipe.lm.is_default:
            raise SettingError(("lm",), f"the head '{self._head.name}' cannot use an LM.")
        self._is_training_data = is_training_data
        held_out = [*held_out, *(example.utterance for example in valid)]
        has_lm = recipe.lm.enabled and is_searchable
        if not (
            has_lm or self._head.tokenizer.is_phonetic
        ):  # Nothing is made from the transcripts.
            training = held_out = []
        transcripts = collect_transcripts(self._head.spelling, training, held_out)
        self._training_sentences = transcripts.sentence_counts
        self._is_fixed_commands = is_command_corpus(training)
        self.language = self._build_language(model, transcripts, has_lm)
        lm, neural = self.language.lm, self.language.neural_lms
        _warn_if_tokenizers_differ(model, self._head)
        search = recipe.model.decode.search
        self._initial_search = as_word_search(search, self._head.settings.role, self.language)
        self.runs_networks = self._initial_search.uses_networks
        self._needs_tuning = isinstance(search, GreedySettings) and bool(lm or self.runs_networks)
        if neural and not self._needs_tuning and "neural_weight" not in search.dump():
            raise SettingError(("lm", "neural"), "the search has no use for it. Use kind: rescore.")
        self.decoder = self._build_decoder(
            model, self._initial_search if self._needs_tuning else search
        )
        if (
            self._needs_tuning or lm
        ):  # It is compiled on first use, and that must precede the deadline.
            self.decoder(example, [0.0])

    def _build_language(
        self, model: Model, transcripts: LmTranscripts, has_lm: bool
    ) -> SearchLexicon:
        settings, head, policy = self._recipe.lm, self._head, self._recipe.model.text
        listed = settings.lexicon
        lexicon = (
            head.tokenizer.read_lexicon(Path(listed), policy, settings.encoding) if listed else None
        )
        neural = [NeuralLmFile(path).load_for(head).to(model.device) for path in settings.neural]
        language = SearchLexicon(head.tokenizer, policy, None, lexicon, neural_lms=neural)
        if has_lm and settings.file:
            from sonant.lm.arpa import load_arpa  # It imports numba, which takes a while.

            language = replace(language, lm=load_arpa(Path(settings.file), settings.encoding))
            language = remove_lm_leaks(language, transcripts, settings.all_ngrams)
        elif has_lm:
            corpora = {
                data.path: data.reading_options(False) for data in self._recipe.data.values()
            }
            sources = match_readings(settings.text, corpora, Reading(encoding=settings.encoding))
            lm = estimate_lm(head.spelling, transcripts, sources, settings, settings.all_ngrams)
            language = replace(language, lm=lm)
        language = remove_lexicon_leaks(language, transcripts)
        if (
            language.phone_tokenizer
        ):  # Its guesses are then listed in a file, and not on the console.
            language.phone_tokenizer.add_words(language.lm_word_ids)
        return language

    def _build_decoder(self, model: Model, search: SearchSettings) -> TranscriptDecoder:
        try:
            return TranscriptDecoder.for_head(model, model.text_head(), search, self.language)
        except SettingError as error:
            raise SettingError(("model", "decode", *error.key_path), error.reason) from None

    def _example_scorer(self, model: Model) -> Scorer:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            [(_, taps)] = run_inference(model.eval(), self._valid[:1])
            return model.scorer(self._head, taps)

    @property
    def tuning_seconds(self) -> float:
        """What to keep back from a budget of minutes."""
        if not self._needs_tuning or not (minutes := self._recipe.budget.minutes):
            return 0.0
        audio = sum(example.seconds for example in self._valid)
        audio *= _NEURAL_TUNING_COST if self.runs_networks else 1
        return min(_TUNING_RTF * audio, _MAX_TUNING_FRACTION * 60 * minutes)

    def write_g2p_guesses(self, run: Run) -> None:
        if (phones := self.language.phone_tokenizer) and phones.guessed:
            path, entries = run.path / "guessed.dict", sorted(phones.guessed.items())
            atomic_write(path, "".join(f"{word}\t{guess}\n" for word, guess in entries))
            log.warning(
                "Words that the lexicon lacks, whose guessed pronunciations are in %s (%s): %s",
                *(path, f"{len(entries):,}", format_first_few(sorted(phones.guessed))),
            )

    def tune_and_store(self, model: Model) -> TranscriptDecoder | None:
        """Store the LM in `model` unless it does harm, and return its decoder unless that is
        plain. What the user supplied is always stored."""
        head, search = model.text_head(), self._recipe.model.decode.search
        if self._needs_tuning:
            # With no time, the tuner keeps its first weights, which training data would spoil.
            seconds = 0 if self._is_training_data else self.tuning_seconds or math.inf
            tuner = DecoderTuner(
                *(model, head, self.language, seconds),
                training_sentences=self._training_sentences,
                is_fixed_commands=self._is_fixed_commands,
            )
            tuner.examples += _tuning_cases(model, head, tuner, self._valid)
            best, plain = tuner.tune(self._initial_search), tuner.evaluate(GreedySettings())
            supplied = self._recipe.lm.text or self._recipe.lm.file or self._recipe.lm.lexicon
            is_kept = bool(supplied) or tuner.is_worth_keeping(best)
            log.info(
                "The %s takes the validation WER from %.1f%% to %.1f%% and the CER from %.1f%% to "
                "%.1f%%, and is %s.",
                "search" if self.runs_networks else "LM",
                *(plain.scores.wer, best.scores.wer, plain.scores.cer, best.scores.cer),
                f"kept ({tuner.describe(best.search)})" if is_kept else "left out",
            )
            if isinstance(best.search, JointSettings) and best.edit_cost > plain.edit_cost:
                log.info("Without it, a decoder can lose its place in a longer utterance.")
            search = best.search if is_kept else search
        if not isinstance(search, GreedySettings):
            set_decoder(model, head, self.language, search)
        elif self.language.phone_tokenizer:
            set_pronunciations(model, head, self.language.without_lms())
        else:
            return None
        return self._build_decoder(model, search)


def _warn_if_tokenizers_differ(model: Model, lead: TextHead) -> None:
    if lead.settings.role not in ("forward", "backward") or "ctc" in model.search_heads(lead):
        return
    for head in map(model.text_head, model.settings.text_heads):
        is_alike = (head.tap, head.spelling.transcript) == (lead.tap, lead.spelling.transcript)
        if (
            head.settings.role == "ctc"
            and is_alike
            and head.tokenizer.tokens != lead.tokenizer.tokens
        ):
            message = "'%s' cannot join the search of '%s', as their units differ."
            log.warning(message, head.name, lead.name)


def _sample_by_duration(examples: Sequence[Example], seconds: float) -> list[Example]:
    shuffled = sorted(examples, key=lambda one: derive_seed("sample", one.utterance.id))
    totals = itertools.accumulate((one.seconds for one in shuffled), initial=0.0)
    kept = {id(one) for one, before in zip(shuffled, totals, strict=False) if before < seconds}
    return [one for one in examples if id(one) in kept]


@torch.no_grad()
def _tuning_cases(
    model: Model, head: TextHead, tuner: DecoderTuner, examples: Sequence[Example]
) -> list[TuningExample]:
    cases = []
    for batch, taps in run_inference(model, examples):
        numbers = tuner.add_batch(taps, [example.seconds for example in batch.examples])
        for one, number in zip(batch.examples, numbers, strict=True):
            if (reference := head.reference(one.utterance)) is not None:
                heard = SegmentOutputs(one.seconds, [(0.0, one.seconds)], [number])
                cases.append(TuningExample(one.utterance.id, reference, heard))
    return cases
