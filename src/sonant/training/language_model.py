"""A run's language model, lexicon and decoder.

They are built before training, so that a mistake in the recipe shows at once, and tuned after it.
The building and tuning are those of `sonant tune`, in `sonant.recognition`.
"""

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
from sonant.recognition import tuning
from sonant.recognition.decoding import TranscriptDecoder
from sonant.recognition.inference import SegmentOutputs
from sonant.recognition.weight_search import MAX_TUNING_SECONDS, DecoderTuner
from sonant.search.base import SearchSettings
from sonant.search.lexicon import SearchLexicon
from sonant.training.config.schema import Recipe
from sonant.training.precompile import is_compiling_ahead
from sonant.training.run_dir import Run
from sonant.utils.console import format_first_few, log
from sonant.utils.files import atomic_write
from sonant.utils.seeds import derive_seed
from sonant.utils.settings import SettingError

_TUNING_RTF = 0.03
"""Under a time budget, the seconds that tuning may take for each second of validation audio."""
_NEURAL_TUNING_COST = 4
"""How many times as long it may take if the search runs a network."""
_MIN_CHAR_LM_TUNING_SECONDS = 10.0
"""The least that it may take with a character LM, which has more weights and a slower search."""
_MAX_TUNING_FRACTION = 0.08
"""The largest share of the time budget that it may take."""


class DecodingSetup:
    """The LMs, lexicon and search that a run's main head decodes with."""

    def __init__(
        self,
        recipe: Recipe,
        model: Model,
        training: Sequence[Utterance],
        valid: Sequence[Example],
        held_out: Iterable[Utterance],
        is_training_data: bool,
    ) -> None:
        """Build the LM from the `training` transcripts, and a decoder with untuned weights.

        The search will be tuned on `valid`. Its text is kept out of the LM and the lexicon, and so
        is that of any other validation utterances, which are `held_out`. `is_training_data` says
        that the corpus was too small for `valid` to be held out.
        """
        head, search = model.text_head(), recipe.model.decode.search
        self._recipe, self._head, self._is_training_data = recipe, head, is_training_data
        self._valid = _sample_by_duration(valid, MAX_TUNING_SECONDS)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            [(_, taps)] = run_inference(model.eval(), self._valid[:1])
            scorer = model.scorer(head, taps)
        no_lm = SearchLexicon(head.units, recipe.model.text)
        can_use_lm = head.settings.resolve_search(search, no_lm).can_use_lm(scorer)
        if not can_use_lm and not recipe.lm.is_default:
            raise SettingError(("lm",), f"the head '{head.name}' cannot use an LM.")

        has_lm = recipe.lm.enabled and can_use_lm
        held_out = [*held_out, *(example.utterance for example in valid)]
        if not (has_lm or head.units.is_phonetic):  # Nothing is made from the transcripts.
            training = held_out = []
        transcripts = tuning.collect_transcripts(head, training, held_out)
        self._training_sentences = transcripts.sentence_counts
        self._is_fixed_commands = is_command_corpus(training)
        self.language = self._build_language(model, transcripts, has_lm)
        _warn_if_tokenizers_differ(model, head)

        self._initial_search = head.settings.resolve_search(search, self.language)
        self.runs_networks = self._initial_search.uses_networks
        """Whether the search consults a network, which makes decoding slower."""
        # A search that the recipe names is kept as it is.
        self._needs_tuning = search.is_greedy and bool(self.language.lm or self.runs_networks)
        search = self._initial_search if self._needs_tuning else search
        if self.language.neural_lms and "neural_weight" not in search.dump():
            raise SettingError(("lm", "neural"), "the search has no use for it. Use kind: rescore.")
        self.decoder = self._build_decoder(model, search)
        is_left_to_helper = is_compiling_ahead() and not self.runs_networks
        if (self._needs_tuning or self.language.lm) and not is_left_to_helper:
            self.decoder(scorer, [0.0])  # This compiles the search, well before the deadline.

    @property
    def tuning_seconds(self) -> float:
        """The time to reserve for tuning out of a time budget, or 0 if there is no such budget."""
        minutes = self._recipe.budget.minutes
        if not (self._needs_tuning and minutes):
            return 0.0
        audio_seconds = sum(example.seconds for example in self._valid)
        audio_seconds *= _NEURAL_TUNING_COST if self.runs_networks else 1
        floor = _MIN_CHAR_LM_TUNING_SECONDS if self.language.char_lm else 0.0
        return min(max(_TUNING_RTF * audio_seconds, floor), _MAX_TUNING_FRACTION * 60 * minutes)

    def write_g2p_guesses(self, run: Run) -> None:
        """Write the pronunciations that G2P guessed to the run folder, for the user to check."""
        phones = self.language.phone_tokenizer
        if phones and phones.guessed:
            path, words = run.path / "guessed.dict", sorted(phones.guessed)
            atomic_write(path, "".join(f"{word}\t{phones.guessed[word]}\n" for word in words))
            message = "Words that the lexicon lacks, whose guessed pronunciations are in"
            log.warning(f"{message} {path} ({len(words):,}): {format_first_few(words)}")

    def tune_and_store(self, model: Model, elapsed: float) -> TranscriptDecoder | None:
        """Tune the search, and store it and the LM in `model` unless they do harm.

        `elapsed` is the seconds that the run has taken so far. Return the model's decoder, or
        `None` if that is plain greedy decoding.
        """
        head, search = model.text_head(), self._recipe.model.decode.search
        if self._needs_tuning:
            search = self._tune(model, head, self._allowed_seconds(elapsed)) or search
        if not search.is_greedy:
            tuning.set_decoder(model, head, self.language, search)
        elif self.language.phone_tokenizer:
            tuning.set_pronunciations(model, head, self.language.without_lms())
        else:
            return None
        return self._build_decoder(model, search)

    def _allowed_seconds(self, elapsed: float) -> float:
        """Return the time for tuning, which is more than was reserved if training ended early."""
        if self._is_training_data:
            return 0  # The tuner then keeps its initial weights, which training data would spoil.
        if not self.tuning_seconds:
            return math.inf
        budget = 60 * (self._recipe.budget.minutes or 0)
        # Half of the spare time is left for scoring and saving the model.
        spare = (budget - elapsed - self.tuning_seconds) / 2
        return max(self.tuning_seconds, min(spare, _MAX_TUNING_FRACTION * budget))

    def _tune(self, model: Model, head: TextHead, seconds: float) -> SearchSettings | None:
        """Return the tuned search, unless greedy decoding beats it and the user supplied no LM."""
        tuner = DecoderTuner(
            *(model, head, self.language, seconds),
            training_sentences=self._training_sentences,
            is_fixed_commands=self._is_fixed_commands,
        )
        with torch.no_grad():
            for batch, taps in run_inference(model, self._valid):
                indices = tuner.add_batch(taps, [example.seconds for example in batch.examples])
                for example, index in zip(batch.examples, indices, strict=True):
                    whole = SegmentOutputs(example.seconds, [(0.0, example.seconds)], [index])
                    tuner.add_utterance(example.utterance, whole)
        lm = self._recipe.lm
        is_supplied = bool(lm.text or lm.file or lm.lexicon)
        best, greedy, is_kept, summary = tuner.tune(self._initial_search, always_keep=is_supplied)
        log.info(
            f"The {'search' if self.runs_networks else 'LM'} takes the validation WER from "
            f"{greedy.scores.wer:.1f}% to {best.scores.wer:.1f}% and the CER from "
            f"{greedy.scores.cer:.1f}% to {best.scores.cer:.1f}%, and is "
            + (f"kept ({summary})." if is_kept else "left out.")
        )
        if best.search.is_safer_than_greedy and best.edit_cost > greedy.edit_cost:
            log.info("Without it, a decoder can lose its place in a longer utterance.")
        return best.search if is_kept else None

    def _build_language(
        self, model: Model, transcripts: LmTranscripts, has_lm: bool
    ) -> SearchLexicon:
        """Read or estimate what the recipe's `lm` section asks for, without the held-out text."""
        settings, head, policy = self._recipe.lm, self._head, self._recipe.model.text
        lexicon = None
        if settings.lexicon:
            lexicon = head.units.read_lexicon(Path(settings.lexicon), policy, settings.encoding)
        neural = [NeuralLmFile(path).load_for(head).to(model.device) for path in settings.neural]
        language = SearchLexicon(head.units, policy, None, lexicon, neural_lms=neural)
        if has_lm and settings.file:
            from sonant.lm.arpa import load_arpa  # It imports numba, which takes a while.

            language = replace(language, lm=load_arpa(Path(settings.file), settings.encoding))
            language = tuning.remove_lm_leaks(language, transcripts, settings.all_ngrams)
            language = tuning.add_char_lm(language, transcripts)
        elif has_lm:
            corpora = {src.path: src.reading_options(False) for src in self._recipe.data.values()}
            texts = match_readings(settings.text, corpora, Reading(encoding=settings.encoding))
            language = tuning.estimate_lm(
                language, head, transcripts, texts, settings, settings.all_ngrams
            )
        language = tuning.remove_lexicon_leaks(language, transcripts)
        if language.phone_tokenizer:  # Guesses that are made now go to a file, not the console.
            language.phone_tokenizer.add_words(language.lm_word_ids)
        return language

    def _build_decoder(self, model: Model, search: SearchSettings) -> TranscriptDecoder:
        try:
            return TranscriptDecoder.for_head(model, model.text_head(), search, self.language)
        except SettingError as error:
            raise SettingError(("model", "decode", *error.key_path), error.reason) from None


def _warn_if_tokenizers_differ(model: Model, main: TextHead) -> None:
    """Warn if only a different tokenizer keeps a CTC head out of joint CTC/attention decoding."""
    if main.settings.role not in ("forward", "backward") or "ctc" in model.search_heads(main):
        return
    for head in map(model.text_head, model.settings.text_heads):
        is_alike = (head.tap, head.spelling.transcript) == (main.tap, main.spelling.transcript)
        has_other_tokens = head.units.tokens != main.units.tokens
        if head.settings.role == "ctc" and is_alike and has_other_tokens:
            message = "'%s' cannot join the search of '%s', as their units differ."
            log.warning(message, head.name, main.name)


def _sample_by_duration(examples: Sequence[Example], seconds: float) -> list[Example]:
    """Return a fixed random sample that lasts about `seconds`, in the examples' own order."""
    shuffled = sorted(examples, key=lambda example: derive_seed("sample", example.utterance.id))
    starts = itertools.accumulate((example.seconds for example in shuffled), initial=0.0)
    kept = {id(ex) for ex, start in zip(shuffled, starts, strict=False) if start < seconds}
    return [example for example in examples if id(example) in kept]
