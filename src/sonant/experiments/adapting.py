"""`sonant.adapt`: teaching a finished model a little more, without harming what it knows."""

import copy
import math
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from sonant.audio.reading import Audio, AudioSpan, array_blocks
from sonant.console import Progress, log, some_of, speaking
from sonant.cores.sharing import sharing_cores
from sonant.corpus.cache import Example, FeatureCache
from sonant.corpus.hashing import AudioHasher, AudioHashes
from sonant.corpus.options import Reading
from sonant.corpus.splits import sample
from sonant.corpus.utterance import Utterance, list_problems, warn_of
from sonant.errors import SonantError
from sonant.experiments.anchor import Anchor
from sonant.experiments.gentle import GENTLE_TASK, Gentle, suits
from sonant.experiments.origins import Lesson, Origins, correction
from sonant.experiments.vocabulary import add_words, with_letters
from sonant.files import Location, Locations, refuse_to_replace
from sonant.locking import locked
from sonant.model.model import Model
from sonant.model.record import RecordedScore
from sonant.plugins import load_plugins
from sonant.recognition.decoding import Decoder
from sonant.recognition.familiarity import record_of
from sonant.recognition.listening import Input
from sonant.recognition.model_file import load_model, save_model
from sonant.seeds import derive_rng
from sonant.text.scoring import Scores
from sonant.training.brief import Brief
from sonant.training.documents import Overrides
from sonant.training.splitting import without_shared_audio

TASK = {
    "optimizer": {"kind": "adam", "lr": 3e-4},
    "clip_norm": 2,
    "augment": {"speed": {"probability": 0.5}},
}
_WITH_NEW_LETTERS = {"groups": [{"match": ["heads"], "optimizer": {"lr": 1e-2}}]}
USUAL_TOLERANCE = 1.0
NO_VALIDATION_DATA = (
    "There is no validation data, so nothing could show whether this harms the model. Name the "
    "model's run folder, or give --valid some transcribed recordings that it was not trained on. "
    "--tolerance inf accepts the result unchecked."
)
_MOST_UPDATES, _LEAST_UPDATES, _EPOCHS = 40, 20, 5  # The first for a correction; else for a corpus.
_CORRECTED, _NEW, _EARLIER, _REPLAYED = 2, 8, 2, 8  # Utterances of each kind in a batch.
_SECONDS_READ, _LARGE = 600.0, 20e6  # Of each kind of old data. A large model reads a fifth.
_ANCHOR_WEIGHT, _RECHECKED = 5.0, 30
_SURVEYS, _SURVEYED = 3, 24  # Batches, and the old utterances in each.


@dataclass(frozen=True)
class Adaptation:
    """Rates are in percent."""

    model: Path | None
    """Where the new model was written, or `None` if it was refused."""
    reason: str | None
    """Why it was refused."""
    updates: int
    wer_before: float
    """On what it was taught, as is `wer_after`."""
    wer_after: float
    valid_wer_before: float | None
    """`None` if there was nothing to validate on, as is `valid_wer_after`."""
    valid_wer_after: float | None
    heard_before: str
    """The first utterance that it was taught, as is `heard_after`."""
    heard_after: str
    new_words: tuple[str, ...]
    replayed: int
    """How many old utterances it had to draw on."""


@sharing_cores(exact=True)
def adapt(
    model: Location,
    data: Location | None = None,
    *,
    out: Location,
    audio: Input | None = None,
    text: str | None = None,
    sample_rate: int | None = None,
    replay: Location | None = None,
    valid: Location | None = None,
    tolerance: float = USUAL_TOLERANCE,
    updates: int | None = None,
    overrides: Overrides = (),
    seed: int = 0,
    reading: Reading | None = None,
    plugins: Locations = (),
    quiet: bool = False,
) -> Adaptation:
    """Teach `model` a corpus, or that `audio` says `text`, and write the result to `out`.

    Nothing is written if the validation WER rises by more than `tolerance` points, or if there is
    nothing to validate on and `tolerance` is not infinite. `replay` and `valid` name data in place
    of those that the model was trained with.
    """
    if (data is None) == (audio is None) or (audio is None) != (text is None):
        raise SonantError("Give either a corpus, or --audio with --text.")
    if not tolerance >= 0 or (updates is not None and updates < 1):
        raise SonantError("--tolerance starts at 0, and --updates at 1. Change them.")
    path = Path(out).expanduser()
    with speaking(quiet), locked(path), closing(FeatureCache()) as cache:
        refuse_to_replace(path)
        load_plugins(plugins)
        old, reading = load_model(model), reading or Reading()
        record, origins = record_of(old), Origins.of(old).with_data(replay, valid, reading)
        transcript = old.text_head().spelling.transcript
        if data is not None:
            lesson: Lesson | None = Lesson.of(data, reading)
            new = Lesson.of(data, reading).utterances(transcript, reading.allow_commands)
        else:
            span = _span_of(audio, sample_rate)
            lesson = (
                Lesson.of_file(audio, text or "") if isinstance(audio, str | os.PathLike) else None
            )
            new = [correction(span, text or "", transcript)]
        earlier = origins.earlier(transcript, reading.allow_commands)
        named = [key for key, one in {"replay": replay, "valid": valid}.items() if one]
        replayed, held = origins.listed(record, reading.allow_commands, named)
        hashes = AudioHasher()
        had_validation, name = bool(held), "the data to learn"
        held, apart = without_shared_audio(
            held, {name: new}, [name], AudioHashes(), hashes, "the validation data"
        )
        if had_validation and not held and math.isfinite(tolerance):
            raise SonantError(
                "All the validation data is among what is being taught, so nothing could show "
                "whether that harms the model. Give --valid other recordings."
            )
        new, earlier, replayed = (
            apart[name],
            *(
                list(compress(old_data, ~hashes(old_data).found_in(hashes(held))))
                for old_data in (earlier, replayed)
            ),
        )
        learner = with_letters(copy.deepcopy(old), new)
        task = TASK if learner.inventories == old.inventories else TASK | _WITH_NEW_LETTERS
        brief = Brief(learner, task, overrides, cache)
        session = _Session(old, brief, new, earlier, replayed, held, seed)
        session.check(named, needs_validation=math.isfinite(tolerance))
        is_usual = task is TASK and not (overrides or updates)
        result = session.run(updates, data is None, may_be_gentle=data is None and is_usual)
        if reason := _objection(result, origins.first_wer, tolerance):
            return replace(result, reason=reason)
        first = result.valid_wer_before if origins.first_wer is None else origins.first_wer
        lessons = (*origins.lessons, *filter(None, [lesson]))
        brief.model.origins = origins.model_copy(
            update={"lessons": lessons, "first_wer": first}
        ).dump()
        record = record.having_learned(hashes([*new, *session.replayed]))
        brief.model.record = replace(
            record, validated=record.validated | hashes(held), scores=session.scores
        )
        save_model(brief.model, path, is_retuned=True)
        if data is None and result.wer_after:
            log.warning("It still mishears this recording. Check the text, or give more --updates.")
        return replace(result, model=path)


def _span_of(audio: Input | None, rate: int | None) -> AudioSpan:
    if isinstance(audio, str | os.PathLike | bytes):
        return AudioSpan.of(audio if isinstance(audio, bytes) else Path(audio).expanduser())
    blocks = list(array_blocks(audio, rate))
    samples = np.concatenate([block.samples for block in blocks])
    peak = max(np.abs(samples).max(initial=0), 1)
    return AudioSpan.of(Audio(samples / peak, blocks[0].rate).encode())


def _objection(result: Adaptation, first: float | None, tolerance: float) -> str | None:
    """Measuring from the first model too keeps small losses from adding up."""
    before, after = result.valid_wer_before, result.valid_wer_after
    if before is None or after is None:
        return None
    if after <= min(before, before if first is None else first) + tolerance or after <= before:
        return None
    since = f" ({first:.1f}% before any adaptation)" if first is not None and first < before else ""
    return (
        f"The validation WER would go from {before:.1f}%{since} to {after:.1f}%, a rise of more "
        f"than {tolerance:g}. Check that the text is what was said, or raise --tolerance."
    )


class _Session:
    def __init__(
        self,
        old: Model,
        brief: Brief,
        new: Sequence[Utterance],
        earlier: Sequence[Utterance],
        replay: Sequence[Utterance],
        valid: Sequence[Utterance],
        seed: int,
    ) -> None:
        self._old, self._brief, self._seed = old, brief, seed
        self.scores: tuple[RecordedScore, ...] = ()
        """On the validation data, once it has run."""
        self._new, problems = brief.load(new, to_learn=True)
        if not self._new:
            raise SonantError(f"There is nothing to learn from:{list_problems(problems)}")
        warn_of(problems, "Utterances left out")
        is_large = sum(one.numel() for one in old.parameters()) > _LARGE
        seconds, taught = _SECONDS_READ / (5 if is_large else 1), {one.audio for one in new}
        order = derive_rng(seed, len(earlier)).permutation(len(replay))
        most = _REPLAYED * _LEAST_UPDATES if len(new) == 1 else None

        def load(utterances: Sequence[Utterance], what: str, to_learn: bool) -> list[Example]:
            """What is taught now replaces anything that was known of the same audio."""
            own = [one for one in utterances if one.audio not in taught or not to_learn]
            examples, problems = brief.load(own, to_learn, seconds)
            warn_of(problems, f"Utterances of {what} that are left out")
            return examples

        latest = {one.audio: one for one in reversed(earlier)}
        self._earlier = load([*reversed(latest.values())], "earlier adaptations", True)
        self._replay = load([replay[at] for at in order[:most]], "the training data", True)
        self._valid = load(sample(valid, None), "the validation data", False)

    @property
    def replayed(self) -> list[Utterance]:
        return [example.utterance for example in self._replay]

    def check(self, named: Sequence[str], needs_validation: bool) -> None:
        for key in named:
            if not (self._valid if key == "valid" else self._replay):
                raise SonantError(f"Nothing in --{key} can be used. Check its transcripts.")
        if needs_validation and not self._valid:
            raise SonantError(NO_VALIDATION_DATA)

    def run(self, updates: int | None, is_correction: bool, may_be_gentle: bool) -> Adaptation:
        brief, model, new = self._brief, self._brief.model, self._new
        before = self._scores(Decoder.of(model, brief.head))
        known = self._right(Decoder.of(model, brief.head))
        words = add_words(model, [one.utterance for one in new])
        decoder = Decoder.of(model, brief.head)
        if may_be_gentle and self._replay and suits(model):
            done = self._correct_gently(decoder, known)
        else:
            done = self._train(updates, is_correction, decoder)
        after = self._scores(decoder)
        if lost := sorted(known - self._right(decoder)):
            log.warning("It now mishears what it was taught earlier: %s", some_of(lost))
        if self._valid:
            is_phones = "phones" in brief.head.units.scored_as
            self.scores = (
                RecordedScore.of("its validation data, after adapting", after[1], is_phones),
            )
        return Adaptation(
            model=None,
            reason=None,
            updates=done,
            wer_before=round(before[0].wer, 2),
            wer_after=round(after[0].wer, 2),
            valid_wer_before=round(before[1].wer, 2) if self._valid else None,
            valid_wer_after=round(after[1].wer, 2) if self._valid else None,
            heard_before=before[0].comparisons[0].hypothesis,
            heard_after=after[0].comparisons[0].hypothesis,
            new_words=tuple(words),
            replayed=len(self._replay) + len(self._earlier),
        )

    def _correct_gently(self, decoder: Decoder, known: set[str]) -> int:
        """Until it is right, and so is all that was taught earlier and is `known`."""
        rule, kept = Gentle(), [one for one in self._earlier if one.utterance.id in known]
        steps = partial(self._brief.updates, seed=self._seed, rule=rule, changes=GENTLE_TASK)
        with rule.surveying(self._brief.model):
            list(steps([(self._earlier, _EARLIER), (self._replay, _SURVEYED)], _SURVEYS))

        def misheard(examples: Sequence[Example]) -> list[Example]:
            pairs = zip(examples, self._brief.compare(examples, decoder), strict=True)
            return [example for example, found in pairs if found.word_errors]

        for done in range(_MOST_UPDATES):
            if not (wrong := misheard(self._new) or misheard(kept)):
                return done
            list(steps([(wrong, len(wrong))], 1))
        return _MOST_UPDATES

    def _train(self, updates: int | None, is_correction: bool, decoder: Decoder) -> int:
        brief, new, objectives = self._brief, self._new, {}
        parts = [(new * _CORRECTED, _CORRECTED) if is_correction else (new, _NEW)]
        parts += [
            (self._earlier, _EARLIER if self._replay else _REPLAYED),
            (self._replay, _REPLAYED),
        ]
        if not self._replay:
            objectives["anchor"] = Anchor(kind="anchor", before=self._old), _ANCHOR_WEIGHT
            log.warning(
                "There is no other training data to replay, so the model is held near its old "
                "outputs. --replay names some."
            )
        for_corpus = max(_LEAST_UPDATES, math.ceil(_EPOCHS * len(new) / _NEW))
        total = updates or (_MOST_UPDATES if is_correction else for_corpus)
        stops_early, done = is_correction and not updates, 0
        with Progress("Adapting") as progress:
            steps = brief.updates(parts, total, self._seed, objectives)
            while done < total and not (
                stops_early and not brief.compare(new, decoder)[0].word_errors
            ):
                progress.show((done := next(steps)) / total)
        return done

    def _right(self, decoder: Decoder) -> set[str]:
        """Of the latest earlier lessons."""
        found = self._brief.compare(self._earlier[:_RECHECKED], decoder)
        return {one.id for one in found if not one.word_errors}

    def _scores(self, decoder: Decoder) -> list[Scores]:
        return [Scores(self._brief.compare(own, decoder)) for own in (self._new, self._valid)]
