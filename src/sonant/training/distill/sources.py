"""Listing all the audio that a student could use: the teacher's corpora, and the user's."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from sonant.corpus.formats.base import is_audio_file
from sonant.corpus.inputs import list_inputs
from sonant.corpus.options import Reading, reading_from_recipe
from sonant.corpus.reader import Corpus, find_unread_files, read_corpus
from sonant.corpus.splits import SplitRole, guess_role, split_role
from sonant.corpus.untranscribed import has_transcript
from sonant.corpus.utterance import Problem, Utterance
from sonant.training.distill.folder import Request
from sonant.utils.console import errors_only, log
from sonant.utils.errors import SonantError
from sonant.utils.files import parse_data_path
from sonant.utils.settings import RawConfig


class Sources:
    """The utterances of all the sources. `recipe` is the teacher's, or empty if it has no run."""

    def __init__(self, request: Request, recipe: RawConfig, allow_commands: bool) -> None:
        self._request, self._allow_commands = request, allow_commands
        self._teacher_data = list(recipe.get("data", {}).values())
        self.offered: list[Utterance] = []
        """The teacher's training corpora, and then the user's audio."""
        self.teacher_validation: list[Utterance] = []
        """The sets that the teacher's recipe names for validation or for reporting."""
        self.named_validation: list[Utterance] = []
        """The transcribed utterances of `--valid`."""
        self.problems: list[Problem] = []
        self._whole_corpora: list[Utterance] = []  # They show what is for validation and testing.

        distinct: dict[tuple[str, str], RawConfig] = {}  # Self-training names a corpus again.
        for source in self._teacher_data:
            distinct.setdefault((source["path"], str(reading_from_recipe(source))), source)
        for source in distinct.values():
            self.offered += self._read_teacher_corpus(source, "train")
        for source in recipe.get("validation", {}).get("sets", {}).values():
            self.teacher_validation += self._read_teacher_corpus(source, "valid")
        self._read_inputs()
        self._read_named_validation()

    @property
    def listed(self) -> list[Utterance]:
        """Every utterance of every corpus that was read, in any split, and some more than once."""
        return self.teacher_validation + self.offered + self._whole_corpora

    def _read(self, source: str, role: SplitRole | None, reading: Reading) -> Corpus:
        """Read a source, and note the other splits of its corpus."""
        corpus = read_corpus(source, role, reading)
        if len(corpus.splits) > 1 or reading.where or parse_data_path(source)[1]:
            with suppress(SonantError), errors_only():  # Only the named split may be readable.
                whole = read_corpus(corpus.path, None, replace(reading, where=()))
                self._whole_corpora += whole.utterances
        self.problems += corpus.problems + corpus.skipped
        return corpus

    def _read_teacher_corpus(self, source: RawConfig, role: SplitRole) -> list[Utterance]:
        try:
            parse_data_path(source["path"])
        except SonantError:  # It may have moved, and be among the user's audio.
            log.warning("The teacher's corpus %s is no longer there.", source["path"])
            return []
        reading = reading_from_recipe(source, self._allow_commands)
        return self._read(source["path"], role, reading).utterances

    def _read_inputs(self) -> None:
        corpora = []
        for source in self._request.audio:
            path, reading = parse_data_path(source)[0], self._reading_for(source)
            if is_audio_file(path):
                # A recording is in its folder's split, as when the shell expands `corpus/*/*.wav`.
                folder = path.parent.name
                split = folder if folder.isalpha() and split_role(folder) else ""
                utterances, _ = list_inputs([source], reading)
                self.offered += [replace(utt, split=split) for utt in utterances]
            else:
                corpora.append(self._read(source, None, reading))
                self._offer_corpus(corpora[-1])
        files_read = frozenset[str]().union(*(corpus.files_read for corpus in corpora))
        for corpus in corpora:
            self.problems += find_unread_files(replace(corpus, files_read=files_read)).problems

    def _offer_corpus(self, corpus: Corpus) -> None:
        """Offer all but the transcribed utterances that `sonant train` finds no role for."""
        has_train_split = bool(with_role(corpus.utterances, "train"))
        for utt in corpus.utterances:
            if has_train_split and has_transcript(utt) and not guess_role(utt.split):
                reason = "its split is not named for training. To use it, pass --split 'train=*'."
                self.problems.append(utt.problem(reason, "skipped"))
            else:
                self.offered.append(utt)

    def _read_named_validation(self) -> None:
        for source in self._request.valid:
            corpus = self._read(source, "valid", replace(self._reading_for(source), where=()))
            if corpus.has_test_data:
                raise SonantError(
                    f"--valid {source} is a test split, which must not steer training. "
                    "Name another."
                )
            if not any(map(has_transcript, corpus.utterances)):
                raise SonantError(f"--valid {source} has no transcripts. Name speech that has.")
            self.named_validation += filter(has_transcript, corpus.utterances)

    def _reading_for(self, source: str) -> Reading:
        """Return the user's reading options, over the teacher's if `source` is of its corpus."""
        path, inherited = parse_data_path(source)[0].resolve(), {}
        for settings in self._teacher_data:
            with suppress(SonantError):
                corpus = parse_data_path(settings["path"])[0].resolve()
                if path.is_relative_to(corpus) or (corpus.is_dir() and corpus.is_relative_to(path)):
                    inherited = settings | {"where": ()}
        return reading_from_recipe(inherited | self._request.reading, self._allow_commands)


def with_role(utterances: Iterable[Utterance], role: SplitRole) -> list[Utterance]:
    """Return the utterances whose split has a role, or seems to, since a leak cannot be undone."""
    return [utt for utt in utterances if guess_role(utt.split) == role]
