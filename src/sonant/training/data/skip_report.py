"""The report of everything in a run's corpora that it neither trains nor validates on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sonant.corpus import utterance
from sonant.corpus.labels import find_similar_speakers
from sonant.corpus.reader import Corpus, find_unread_files
from sonant.corpus.utterance import Problem, Utterance
from sonant.training.run_dir import Run, write_problems
from sonant.utils.console import log


class SkipReport:
    """Collects what is left out on purpose, and reports it with the errors and the unread files."""

    def __init__(self) -> None:
        self._corpora: list[tuple[Corpus, set[str]]] = []  # Each with the splits that were used.
        self._skipped: list[Problem] = []

    def add_corpus(self, corpus: Corpus, also_read: Iterable[str]) -> None:
        """Note a corpus that was read, and any other files, such as CTMs, that were read for it."""
        splits_used = {utt.split for utt in corpus.utterances}
        splits_used |= {problem.split for problem in corpus.problems if problem.split}
        files_read = corpus.files_read.union(also_read)
        warnings = [*corpus.warnings, *find_similar_speakers(corpus.utterances)]
        summary = replace(corpus, utterances=[], files_read=files_read, warnings=warnings)
        self._corpora.append((summary, splits_used))

    def add_dropped(
        self, before: Sequence[Utterance], after: Sequence[Utterance], reason: str
    ) -> None:
        """Note the utterances that a filter removed."""
        if len(after) < len(before):
            ids = {utt.id for utt in after}
            self._skipped += [utt.problem(reason, "skipped") for utt in before if utt.id not in ids]

    def add_skipped(self, problems: Iterable[Problem]) -> None:
        """Note entries that were left out on purpose, each with its reason."""
        self._skipped += problems

    def add_capped(self, source: str, count: int, cap: int) -> None:
        """Note that `max_utterances` left `count` utterances of a corpus unused."""
        if count > 0:
            reason = f"only a sample of it is taken, because max_utterances is {cap:,}."
            self._skipped.append(Problem("", source, reason, kind="skipped", count=count))

    def write(self, run: Run, errors: list[Problem]) -> None:
        """Write skipped.jsonl and problems.jsonl, and log them. Add unread files to `errors`."""
        skipped = self._skipped_by_readers() + self._skipped
        unread: list[Problem] = []
        # A file that one corpus leaves unread may be another of the run's corpora.
        files_read = frozenset[str]().union(*(corpus.files_read for corpus, _ in self._corpora))
        for corpus in {corpus.path: corpus for corpus, _ in self._corpora}.values():
            files = find_unread_files(replace(corpus, files_read=files_read))
            skipped += files.skipped
            unread += files.problems
        skipped, unread = list(dict.fromkeys(skipped)), list(dict.fromkeys(unread))
        if skipped:
            path = write_problems(run, skipped, "skipped.jsonl")
            title = f"Left out on purpose, all listed in {path}"
            log.info("%s", _format_section(title, skipped, max_locations=1))
        if errors or unread:
            path = write_problems(run, errors + unread)
            for title, problems in (("Utterances left out", errors), ("Files not read", unread)):
                if problems:
                    log.warning("%s", _format_section(f"{title}, all listed in {path}", problems))
        warnings = [problem for corpus, _ in self._corpora for problem in corpus.warnings]
        warnings = list(dict.fromkeys(utterance.drop_moot_warnings(warnings, errors)))
        if warnings:
            log.warning("%s", _format_section("Used, but worth a look", warnings))
        errors += unread

    def _skipped_by_readers(self) -> list[Problem]:
        """Return what the readers skipped, except for splits that another dataset uses."""
        skipped = []
        for corpus, splits_used in self._corpora:
            used = (splits for other, splits in self._corpora if other.path == corpus.path)
            used_by_others = set[str]().union(*used) - splits_used
            skipped += [item for item in corpus.skipped if item.split not in used_by_others]
        return skipped


def _format_section(title: str, problems: Sequence[Problem], max_locations: int = 3) -> str:
    lines = utterance.summarize_problems(problems, max_locations)
    return "\n".join([f"{title} ({utterance.count_entries(problems):,}):", *lines])
