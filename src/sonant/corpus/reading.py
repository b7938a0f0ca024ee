"""From a `DATA` argument to its utterances: finding the format and picking the split."""

from dataclasses import dataclass, replace
from pathlib import Path

from sonant.corpus.formats.base import CorpusFormat, Entry
from sonant.corpus.splits import Role, choose_splits, role_of
from sonant.corpus.utterance import Problem, Utterance, list_problems
from sonant.errors import SonantError
from sonant.files import parse_source


@dataclass(frozen=True)
class Corpus:
    source: str
    path: Path
    format: str
    splits: tuple[str, ...]
    """Every split at the source, whether or not it was picked."""
    utterances: list[Utterance]
    problems: list[Problem]

    @property
    def holds_test_data(self) -> bool:
        return any(role_of(utterance.split) == "test" for utterance in self.utterances)


def is_corpus(path: Path) -> bool:
    return bool(_parts(path))


def read_corpus(source: str | Path, role: Role | None = None) -> Corpus:
    """Read the split that `source` names, or else the one that suits `role`."""
    path, asked = parse_source(source)
    if not (parts := _parts(path)):
        raise SonantError(
            f"{source} is not in a corpus format that sonant knows (Sphinx, LibriSpeech, Kaldi, "
            "or a CSV, TSV or JSONL manifest). The simplest is a metadata.csv with the header "
            "file_name,text and a row for each recording."
        )
    entries: list[Entry] = []
    for part, layout in parts:
        name = part.stem if part.is_file() else part.name
        read = list(layout.read(part))
        # A part is named for its split, unless it declares splits of its own.
        if (part != path or role_of(name)) and not any(entry.split for entry in read):
            read = [replace(entry, split=name) for entry in read]
        entries += read
    splits = tuple(sorted({entry.split for entry in entries if isinstance(entry, Utterance)}))
    chosen = choose_splits(splits, asked, role, path) if splits else ()

    utterances: dict[str, Utterance] = {}
    problems = []
    for entry in entries:
        if not entry.split and "" not in chosen and isinstance(entry, Utterance):
            problems.append(entry.problem("it is in no split. Give it one, as the others have."))
        elif entry.split and entry.split not in chosen and splits:
            continue
        elif isinstance(entry, Problem):
            problems.append(entry)
        else:
            first = utterances.get(entry.id)
            if first and first.split != entry.split and first.audio != entry.audio:
                entry = replace(entry, id=f"{entry.split}/{entry.id}")
            if (first := utterances.setdefault(entry.id, entry)) is not entry:
                problems.append(entry.problem(f"{first.where} has the same id. Change one."))
    if not utterances:
        raise SonantError(f"{source} has no usable utterances.{list_problems(problems)}")
    formats = "+".join(dict.fromkeys(layout.name for _, layout in parts))
    return Corpus(str(source), path, formats, splits, list(utterances.values()), problems)


def _parts(path: Path) -> list[tuple[Path, CorpusFormat]]:
    """`path` itself if it is in a known format, or else those of its children that are."""
    try:
        if layout := _detect(path):
            return [(path, layout)]
        children = sorted(path.glob("[!.]*"))
        return [(child, layout) for child in children if (layout := _detect(child))]
    except OSError as error:
        raise SonantError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _detect(path: Path) -> CorpusFormat | None:
    return next((layout for layout in CorpusFormat.known if layout.detect(path)), None)
