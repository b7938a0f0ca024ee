"""The account of what a run's corpora hold that it neither trains nor validates on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sonant.corpus.labels import find_similar_speakers
from sonant.corpus.reader import Corpus, find_unread_files
from sonant.corpus.utterance import (
    Problem,
    Utterance,
    count_entries,
    drop_moot_warnings,
    summarize_problems,
)
from sonant.training.run_dir import Run, write_problems
from sonant.utils.console import log

_MAX_LOCATIONS_SHOWN = 3


class SkipReport:
    """Collects what is left out on purpose, and reports it with the errors and the unread files."""

    def __init__(self) -> None:
        self._corpora: list[tuple[Corpus, set[str]]] = []
        self._skipped: list[Problem] = []

    def add_corpus(self, corpus: Corpus, also_read: Iterable[str]) -> None:
        splits_used = {utterance.split for utterance in corpus.utterances}
        splits_used |= {problem.split for problem in corpus.problems if problem.split}
        files_read = corpus.files_read.union(also_read)
        warnings = [*corpus.warnings, *find_similar_speakers(corpus.utterances)]
        account = replace(corpus, utterances=[], files_read=files_read, warnings=warnings)
        self._corpora.append((account, splits_used))

    def add_dropped(
        self, before: Sequence[Utterance], after: Sequence[Utterance], reason: str
    ) -> None:
        """List the utterances that a filter took out."""
        if len(after) < len(before):
            kept = {utterance.id for utterance in after}
            self._skipped += [x.problem(reason, "skipped") for x in before if x.id not in kept]

    def add_capped(self, source: str, count: int, cap: int) -> None:
        if count > 0:
            reason = f"only a sample of it is taken, because max_utterances is {cap:,}."
            self._skipped.append(Problem("", source, reason, kind="skipped", count=count))

    def write(self, run: Run, errors: list[Problem]) -> None:
        """Add the unread files to `errors`, and write and show the whole account."""
        skipped, unread = self._skipped_by_readers() + self._skipped, list[Problem]()
        # A file that one corpus leaves unread may be another of the run's corpora.
        files_read = frozenset[str]().union(*(corpus.files_read for corpus, _ in self._corpora))
        for corpus in {corpus.path: corpus for corpus, _ in self._corpora}.values():
            files = find_unread_files(replace(corpus, files_read=files_read))
            skipped, unread = skipped + files.skipped, unread + files.problems
        skipped, unread = list(dict.fromkeys(skipped)), list(dict.fromkeys(unread))
        if skipped:
            path = write_problems(run, skipped, "skipped.jsonl")
            log.info(
                "%s", _format_section(f"Left out on purpose, all listed in {path}", skipped, 1)
            )
        if errors or unread:
            path = write_problems(run, errors + unread)
            for title, problems in (("Utterances left out", errors), ("Files not read", unread)):
                if problems:
                    log.warning("%s", _format_section(f"{title}, all listed in {path}", problems))
        warnings = [problem for corpus, _ in self._corpora for problem in corpus.warnings]
        if warnings := drop_moot_warnings(warnings, errors):
            log.warning("%s", _format_section("Used, but worth a look", dict.fromkeys(warnings)))
        errors += unread

    def _skipped_by_readers(self) -> list[Problem]:
        """A split that training does not take is not left out if validation takes it."""
        skipped = []
        for corpus, own_splits in self._corpora:
            used = (splits for other, splits in self._corpora if other.path == corpus.path)
            used_by_others = set[str]().union(*used) - own_splits
            skipped += [item for item in corpus.skipped if item.split not in used_by_others]
        return skipped


def _format_section(
    title: str, problems: Iterable[Problem], places_shown: int = _MAX_LOCATIONS_SHOWN
) -> str:
    listed = list(problems)
    return "\n".join(
        [f"{title} ({count_entries(listed):,}):", *summarize_problems(listed, places_shown)]
    )
