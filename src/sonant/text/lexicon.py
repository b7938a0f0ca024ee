"""Reading pronunciation lexicons, from text files and spreadsheets.

The formats of CMUdict, Kaldi, wav2letter and the Montreal Forced Aligner are all told apart from
their content. A line that could be read in two ways is refused.
"""

import itertools
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sonant.text.normalizer import TextPolicy
from sonant.utils.console import format_first_few, log
from sonant.utils.errors import SonantError
from sonant.utils.spreadsheets import SNIFF_ROWS, is_workbook, read_rows
from sonant.utils.text_files import peek_text, read_numbered_lines

Lexicon = dict[str, list[str]]
"""Each word's pronunciations, the likeliest first, with spaces between the phones."""

_COMMENT = re.compile(r"\s*(#+(\s|$)|;;|//(\s|$))")
_TRAILING_COMMENT = re.compile(r"(^|\s)#\s.*", re.DOTALL)
# Each delimiter, and the lines that use it. A bar between spaces is wav2letter's word boundary.
_TABLE_LINES = {
    "\t": re.compile(r"\s*+[^\t]++\t\s*+\S"),
    ";": re.compile(r"[^\t]+;"),
    ",": re.compile(r"[^\t]+,"),
    "|": re.compile(r"[^\t|]*[^\s|]\|"),
}
_WORD_COLUMN = re.compile(
    "words?|headword|lexeme|lemma|entry|form|orthography|spelling|graphemes?|"
    "wort|mot|palabra|palavra|kata|слово"
)
_PHONE_COLUMNS = (  # In order of preference.
    "phones phonemes phone phoneme pronunciation pronunciations pron arpabet ipa sampa x-sampa "
    "xsampa phonemic phonetic phonetics transcription "
    "aussprache prononciation pronunciación pronúncia произношение транскрипция".split()
)
_PROBABILITY_COLUMNS = ("probability", "prob", "weight")
_MAX_TITLE_ROWS = 10
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_DECIMAL = re.compile(r"-?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
_STRESSED = re.compile(r"(A[AEHOWXY]|E[HRY]|I[HXY]|O[WY]|U[HW])[012]")
_ENCLOSED = re.compile(r"/([^/]+)/|\[([^][]* [^][]*)\]")
_MAX_NUMBERS = 4  # Montreal Forced Aligner's: a probability, and three that are about silence.
_MIN_WORD_LETTERS = 4  # Few phones are written with this many.


class _LexiconRow(NamedTuple):
    """One line of a lexicon file, split into its word and the rest."""

    where: str
    word: str
    cells: list[str]
    """The non-empty cells after the word: any numbers, and then the phones."""
    has_columns: bool
    """Whether the line has cells. If not, only a space ends the word."""


class _LexiconHeader(NamedTuple):
    """The columns that a table's header names."""

    word: int
    others: list[slice]
    """The columns of the probability, if it has one, and of the phones."""


@dataclass(slots=True)
class _LexiconEntry:
    """A row whose cells are parsed into phones and a probability."""

    row: _LexiconRow
    phones: list[str]
    probability: float = 1.0


def read_lexicon(
    path: Path,
    policy: TextPolicy,
    keep_stress: bool = False,
    *,
    bare_words: bool = False,
    separator: str = "|",
    encoding: str | None = None,
) -> Lexicon:
    """Read a lexicon, normalising its words by `policy` so that they match the transcripts.

    ARPAbet's stress digits are dropped unless `keep_stress` is set. With `bare_words`, a word may
    stand alone on its line, and then has no pronunciations. `separator` is a token that only marks
    word boundaries, and is dropped. Entries that cannot be used are listed in a warning.
    """
    rows, titles = _parse_rows(path, encoding)
    left_out = defaultdict[str, list[_LexiconRow]](list, {"they are above the header": titles})
    is_hash_a_letter = any("#" in letter for letter in policy.alphabet)
    entries = []
    for row in rows:
        if row.word.startswith("#") and not is_hash_a_letter:
            left_out["they start with #, which --alphabet does not list"].append(row)
        else:
            entries.append(_LexiconEntry(row, _split_fields(row, separator)))
    while _starts_with_title(entries):
        left_out["they look like a title or a header"].append(entries.pop(0).row)
    _check_columns(entries)
    _parse_probabilities(entries)
    if bare_words:
        _join_phrases(entries)
    else:
        _check_phones(entries)

    # Digits mark stress in ARPAbet, but tone in other languages' lexicons.
    numbered = {phone for entry in entries for phone in entry.phones if phone[-1].isdigit()}
    stress = "012" if not keep_stress and all(map(_STRESSED.fullmatch, numbered)) else ""
    lexicon: Lexicon = {}
    for word, entry in _normalize_entries(entries, policy, left_out):
        known = lexicon.setdefault(word, [])
        pron = " ".join([phone.rstrip(stress) for phone in entry.phones])
        if pron and pron not in known:
            known.append(pron)
    for reason, rows in left_out.items():
        if rows:
            shown = [f"{row.word[:30]} (line {row.where[len(str(path)) + 1 :]})" for row in rows]
            summary = f"entries left out, as {reason} ({len(rows):,})"
            _warn_once(f"{path}: {summary}: {format_first_few(shown)}")
    if not lexicon:
        raise SonantError(f"{path} has no words. Write a word and its phones on each line.")
    return lexicon


@cache
def _warn_once(message: str) -> None:
    """Warn only once, although a run reads its lexicon for its tokenizer and for its decoder."""
    log.warning("%s", message)


def _parse_rows(path: Path, encoding: str | None) -> tuple[list[_LexiconRow], list[_LexiconRow]]:
    """Return the rows of entries, and those above a header. Comments and headers are dropped."""
    rows, titles = list[_LexiconRow](), list[_LexiconRow]()
    header, has_header = None, False
    margin = sys.maxsize  # A sheet may have empty columns on its left.
    for where, cells in _read_cells(path, encoding):
        if _COMMENT.match(next(filter(None, cells), "#")):
            continue
        has_columns = len(cells) > 1
        if named := _parse_header(cells):
            if len(rows) < _MAX_TITLE_ROWS and not has_header:
                rows, titles = [], titles + rows
            header = named if has_columns else None
            has_header = True
            continue
        if not has_columns:
            word, *others = cells[0].split(maxsplit=1)
        elif header:
            word = "".join(cells[header.word : header.word + 1])
            others = [cell for columns in header.others for cell in cells[columns]]
        else:
            margin = min(margin, next(index for index, cell in enumerate(cells) if cell))
            word, *others = cells[margin:]
        joined = "\t".join(others)
        if "\n" in joined:
            raise SonantError(
                f"{where}: a cell after '{word[:40]}' has several lines. "
                "Give each pronunciation a row of its own."
            )
        if "#" in joined:
            others = _TRAILING_COMMENT.sub("", joined).split("\t")
        rows.append(_LexiconRow(where, word, [cell for cell in others if cell], has_columns))
    return rows, titles


def _read_cells(path: Path, encoding: str | None) -> Iterator[tuple[str, list[str]]]:
    """Yield each line's location and cells. A line with only spaces between fields is one cell."""
    if is_workbook(path):
        rows = list(read_rows(path))
        padding = [""] if any(len(cells) > 1 for _, cells in rows) else []
        return ((where, cells + padding) for where, cells in rows)
    if delimiter := _detect_delimiter(peek_text(path, encoding)):
        # Lines with spaces are often added to a lexicon with tabs, but not to one with commas.
        padding = [] if delimiter == "\t" else [""]
        return ((where, cells + padding) for where, cells in read_rows(path, encoding, delimiter))
    return (
        (f"{path}:{number}", [cell.strip() for cell in line.strip().split("\t")])
        for number, line in read_numbered_lines(path, encoding)
    )


def _detect_delimiter(head: str) -> str | None:
    """Return the delimiter that most lines have, if any. A few, as in `,COMMA`, make no table."""
    lines = [line for line in head.split("\n") if line.strip() and not _COMMENT.match(line)]
    for delimiter, pattern in _TABLE_LINES.items():
        matches = sum(bool(pattern.match(line)) for line in lines[:SNIFF_ROWS])
        if 2 * matches > len(lines[:SNIFF_ROWS]):
            return delimiter
    return None


def _parse_header(cells: list[str]) -> _LexiconHeader | None:
    """Parse a row as a header, if it names both the word's column and the phones'."""
    if not _WORD_COLUMN.search(" ".join(cells).lower()):  # This is quick, and rules out most.
        return None
    headings = cells if len(cells) > 1 else cells[0].split()
    names = [heading.lower().partition("(")[0].strip(" :") for heading in headings]
    word = next((i for i, name in enumerate(names) if _WORD_COLUMN.fullmatch(name)), None)
    phones = next((names.index(name) for name in _PHONE_COLUMNS if name in names), None)
    if word is None or phones is None:
        return None
    probability = [slice(i, i + 1) for i, name in enumerate(names) if name in _PROBABILITY_COLUMNS]
    # Under the last heading, each phone may have a cell of its own.
    end = phones + 1 if any(names[phones + 1 :]) else None
    return _LexiconHeader(word, [*probability[:1], slice(phones, end)])


def _split_fields(row: _LexiconRow, separator: str) -> list[str]:
    """Return the numbers and phones after a word, without any slashes or brackets around them."""
    fields: list[str] = []
    for cell in row.cells:
        enclosed = _ENCLOSED.fullmatch(cell)
        fields += (enclosed[1] or enclosed[2] if enclosed else cell).split()
    if len(fields) > 1 and "[" in fields[0] and fields[0] == f"[{_VARIANT.sub('', row.word)}]":
        del fields[0]  # It is HTK's output symbol.
    return [field for field in fields if field != separator]


def _starts_with_title(entries: Sequence[_LexiconEntry]) -> bool:
    """Return whether the first row has words where the others have phones, as any header does."""
    if len(entries) < 2:
        return False
    if not any(len(field) > _MIN_WORD_LETTERS and field.isalpha() for field in entries[0].phones):
        return False
    others = [entry.phones for entry in entries[1:100]]
    phones = {phone for phones in others for phone in phones}
    are_spaced = 2 * sum(len(phones) > 1 for phones in others) > len(others)
    return are_spaced and phones.isdisjoint(entries[0].phones)


def _check_columns(entries: Sequence[_LexiconEntry]) -> None:
    """Refuse extra columns, such as a gloss or part of speech, that would be taken for phones."""
    if all(len(entry.row.cells) < 2 for entry in entries):
        return
    columns = [list(itertools.dropwhile(_is_number, entry.row.cells)) for entry in entries]
    has_spaces = any(" " in cell for cells in columns for cell in cells)
    counts = Counter(cell for cells in columns for cell in cells)
    is_phone_a_cell = not has_spaces and sum(map(len, counts)) < _MIN_WORD_LETTERS * len(counts)
    for entry, cells in zip(entries, columns, strict=True):
        if len(cells) > 1 and not is_phone_a_cell:
            raise SonantError(
                f"{entry.row.where}: '{entry.row.word[:40]}' has several columns after it, and it "
                "is not clear which has the phones. Remove the others, or add a header that names "
                "every column, with 'word' and 'pronunciation' among them."
            )


def _is_number(field: str) -> bool:
    return field.isdecimal() or bool(_DECIMAL.fullmatch(field))


def _parse_probabilities(entries: Sequence[_LexiconEntry]) -> None:
    """Move the numbers before each entry's phones out of them. The first is its probability.

    A spreadsheet saves 1.0 as 1, but X-SAMPA has phones that are digits. So a whole number counts
    only where others show that the lexicon has numbers, and if it is not also a phone.
    """
    runs = [list(itertools.takewhile(_is_number, entry.phones)) for entry in entries]
    if not any(runs):
        return
    phones = {
        phone
        for entry, run in zip(entries, runs, strict=True)
        for phone in entry.phones[len(run) :] or entry.phones[-1:]
    }
    has_decimals = any(not field.isdecimal() for run in runs for field in run)
    if not (has_decimals or (all(runs) and not all(map(str.isdecimal, phones)))):
        return
    in_every_entry = min(map(len, runs))
    for entry, run in zip(entries, runs, strict=True):
        count = len(run)
        while count > in_every_entry and run[count - 1].isdecimal() and run[count - 1] in phones:
            count -= 1
        count = min(count, _MAX_NUMBERS)
        entry.phones = entry.phones[count:]
        entry.probability = float(run[0].replace(",", ".")) if count else 1.0


def _join_phrases(entries: Sequence[_LexiconEntry]) -> None:
    """In a plain word list, treat `new york` as two words, and not as a word and its phones."""
    if 2 * sum(not entry.phones for entry in entries) < len(entries):
        return
    for entry in entries:
        if not entry.row.has_columns and any(len(field) > 2 for field in entry.phones):
            entry.row = entry.row._replace(word=" ".join([entry.row.word, *entry.phones]))
            entry.phones = []


def _check_phones(entries: Sequence[_LexiconEntry]) -> None:
    """Refuse entries whose phones are missing, or include things that cannot be phones."""
    final = {entry.phones[-1] for entry in entries if entry.phones}
    phones = {phone for entry in entries for phone in entry.phones}
    numbers = set(filter(_DECIMAL.fullmatch, phones))
    list_marks = {phone for phone in phones - final if phone[-1] in ",;" or phone == "/"}
    longest, are_capitals = max(map(len, final), default=0), "".join(final).isupper()
    for entry in entries:
        where, word = entry.row.where, entry.row.word[:40]
        if not entry.phones:
            raise SonantError(
                f"{where}: '{word}' has no phones. Write them after the word, or if this is no "
                "entry, start the line with # and a space."
            )
        for number in numbers.intersection(entry.phones):
            raise SonantError(
                f"{where}: '{word}' has the number {number[:20]} among its phones. Remove it, or "
                f"put it before them, where there may be up to {_MAX_NUMBERS}."
            )
        if not list_marks.isdisjoint(entry.phones):
            raise SonantError(
                f"{where}: '{word}' seems to have several pronunciations. Give each its own line."
            )
        first = entry.phones[0]
        is_long = len(first) >= _MIN_WORD_LETTERS and len(first) > longest
        is_odd = is_long or (are_capitals and first.islower() and len(first) > 1)
        if is_odd and first.isalpha() and not entry.row.has_columns:
            raise SonantError(
                f"{where}: it is not clear whether '{first[:40]}' is a phone, or more of the word "
                f"'{word}'. Put a tab between the word and its phones."
            )
    multiletter = (entry for entry in entries if len(entry.row.word) > 1)
    single_phone = (entry for entry in multiletter if len(entry.phones) == 1)
    unspaced = [entry for entry in single_phone if len(entry.phones[0]) >= _MIN_WORD_LETTERS]
    if 2 * len({entry.phones[0] for entry in unspaced}) > len(entries):
        raise SonantError(
            f"{unspaced[0].row.where}: '{unspaced[0].phones[0][:40]}' would be a single phone, as "
            "would most of the other pronunciations. Put spaces between the phones, and the word "
            "before them."
        )


def _normalize_entries(
    entries: Sequence[_LexiconEntry], policy: TextPolicy, left_out: dict[str, list[_LexiconRow]]
) -> list[tuple[str, _LexiconEntry]]:
    """Pair each usable entry with its normalised word, likeliest first. Add the others to
    `left_out`."""
    exact, changed = list[tuple[str, _LexiconEntry]](), list[tuple[str, _LexiconEntry]]()
    for entry in sorted(entries, key=lambda entry: -entry.probability):
        written = _VARIANT.sub("", entry.row.word)
        words = policy.apply(written).split()
        if not words:
            left_out["they have no word once they are normalised"].append(entry.row)
        elif len(words) > 1 and entry.phones:
            left_out["they are several words, which each need their own entry"].append(entry.row)
        else:
            has_lost_letters = len(words[0]) < len(unicodedata.normalize("NFC", written))
            (changed if has_lost_letters else exact).extend((word, entry) for word in words)
    # `a.` must not give `a` its pronunciation, if `a` has its own.
    taken = {word for word, _ in exact}
    for word, entry in changed:
        if word in taken and entry.phones:
            left_out["another entry has their word without its punctuation"].append(entry.row)
    return [pair for pair in changed if pair[0] not in taken] + exact
