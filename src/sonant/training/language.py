"""A run's language model: made before training, so that mistakes show at once, and tuned after."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from sonant.console import log, some_of
from sonant.corpus.batching import decoding_batches, pad
from sonant.corpus.cache import Example
from sonant.corpus.options import Reading
from sonant.corpus.sentences import read_sentences
from sonant.files import write_atomically
from sonant.lm.kneser_ney import estimate
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.recognition.decoding import Decoder
from sonant.recognition.tuning import MAX_TUNING_SECONDS, Case, Tuner, describe_search, store
from sonant.search.base import Greedy, Scorer, emissions_of
from sonant.search.beam import Beam
from sonant.search.emissions import FrameScores
from sonant.search.language import Language
from sonant.seeds import derive_seed
from sonant.settings import SettingError
from sonant.training.recipe import LmSettings, Recipe
from sonant.training.run import Run

_TUNING_PER_AUDIO_SECOND = 0.03  # The seconds that tuning may take, with a budget of minutes,
_TUNING_SHARE = 0.05  # and its most, as a share of them.


class RunLanguage:
    """How the main head is to decode."""

    def __init__(
        self, recipe: Recipe, model: Model, training: Iterable[Example], valid: Sequence[Example]
    ) -> None:
        self._recipe, self._head = recipe, model.text_head()
        self._valid = _at_most(valid, MAX_TUNING_SECONDS)
        self._frame_seconds, lm = model.frame_seconds(self._head), None
        example = self._scorer(model)
        can_search = recipe.lm.enabled and isinstance(example, FrameScores)
        if can_search and recipe.lm.file:
            from sonant.lm.arpa import load_arpa  # It imports numba, which takes a while.

            lm = load_arpa(Path(recipe.lm.file))
        elif can_search:
            name = self._head.spelling.transcript
            written = (example.utterance.transcript(name) or "" for example in training)
            lines = itertools.chain(written, read_sentences(recipe.lm.text, "train", Reading()))
            lm = estimate(self._head.spelling.sentences(lines), recipe.lm).model
        elif recipe.lm.enabled and recipe.lm != LmSettings():
            raise SettingError(("lm",), f"the head '{self._head.name}' cannot use an n-gram LM.")
        units, policy, listed = self._head.units, recipe.model.text, recipe.lm.lexicon
        self.language = Language(
            units, policy, lm, units.read_lexicon(Path(listed), policy) if listed else None
        )
        self._head.units.expect(self.language.lm_words)  # Guesses are listed in a file instead.
        search = recipe.model.decode.search
        self._is_tuned = lm is not None and isinstance(search, Greedy)
        self.decoder = Decoder(
            Beam() if self._is_tuned else search, self.language, self._frame_seconds
        )
        if lm:  # The search is compiled on first use, which must not come after the deadline.
            self.decoder(example, [0.0])

    def _scorer(self, model: Model) -> Scorer:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            taps = model.eval()(*pad([self._valid[0].features()]))
            return self._head.scorer(taps)

    @property
    def seconds_to_tune(self) -> float:
        """What to keep back from a budget of minutes."""
        if not self._is_tuned or not (minutes := self._recipe.budget.minutes):
            return 0.0
        audio = sum(example.seconds for example in self._valid)
        return min(_TUNING_PER_AUDIO_SECOND * audio, _TUNING_SHARE * 60 * minutes)

    def list_guesses(self, run: Run) -> None:
        if (phones := self.language.pronouncer) and phones.guessed:
            path, entries = run.path / "guessed.dict", sorted(phones.guessed.items())
            write_atomically(path, "".join(f"{word}\t{guess}\n" for word, guess in entries))
            log.warning(
                "Words that the lexicon lacks, whose guessed pronunciations are in %s (%s): %s",
                *(path, f"{len(entries):,}", some_of(list(phones.guessed))),
            )

    def give_to(self, model: Model) -> Decoder | None:
        """Store the LM in `model` if it helps, and return its decoder unless that is plain."""
        head, search = model.text_head(), self._recipe.model.decode.search
        if self._is_tuned:
            deadline = time.monotonic() + (self.seconds_to_tune or math.inf)
            tuner = Tuner(head, self.language, _cases(model, head, self._valid), deadline)
            plain, best = tuner.score(Greedy()), tuner.tune(Beam())
            is_better = best.scores.wer < plain.scores.wer
            log.info(
                "The LM takes the validation WER from %.1f%% to %.1f%%, and is %s.",
                *(plain.scores.wer, best.scores.wer),
                f"kept ({describe_search(best.search)})" if is_better else "left out",
            )
            search = best.search if is_better else search
        if not isinstance(search, Greedy):
            store(model, head, self.language, search)
        elif not self.language.pronouncer:
            return None
        return Decoder(search, self.language, self._frame_seconds)


def _at_most(examples: Sequence[Example], seconds: float) -> list[Example]:
    shuffled = sorted(examples, key=lambda one: derive_seed("sample", one.utterance.id))
    totals = itertools.accumulate((one.seconds for one in shuffled), initial=0.0)
    return [one for one, before in zip(shuffled, totals, strict=False) if before < seconds]


@torch.no_grad()
def _cases(model: Model, head: TextHead, examples: Sequence[Example]) -> list[Case]:
    cases = []
    for indices in decoding_batches([example.seconds for example in examples]):
        chosen = [examples[index] for index in indices]
        scorer = head.scorer(model(*pad([example.features() for example in chosen])))
        for example, emissions in zip(chosen, emissions_of(scorer), strict=True):
            if (reference := head.reference(example.utterance)) is not None:
                cases.append(Case(example.utterance.id, reference, FrameScores([emissions])))
    return cases
