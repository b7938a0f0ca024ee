"""Learning a `Punctuator` from written text.

Each source of text teaches only what it has. So a large text in lower case, such as one that was
prepared for a language model, does not undo what the transcripts teach about capitals.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from sonant.lm.leakage import sentence_owners
from sonant.lm.ngram import WordIndexer
from sonant.text.punctuation import features
from sonant.text.punctuation.classifier import Classifier, Example
from sonant.text.punctuation.labels import OPENING_MARKS, LabelledWord, LabelReader
from sonant.text.punctuation.restorer import NO, START, STOP, YES, Conventions, Punctuator

MAX_WORDS = 150_000
"""The most words that are learned from, which takes a few seconds."""

_PROBE_WORDS = 5_000  # A source whose first words have nothing to teach is read no further.
_MIN_LINE_SHARE = 0.1  # With capitals or marks in fewer of its lines, a source has only strays.
_MIN_MARK_COUNT, _MAX_MARKS = 3, 12
_COPY_WORDS = 5  # Two texts that share a run of this many words probably have one source.

Line = list[LabelledWord]


class _OwnedLine(NamedTuple):
    """A line, and for each word the number of the first line that says the same thing."""

    words: Line
    owners: list[int]


def train_punctuator(
    transcripts: Sequence[Iterable[str]],
    reader: LabelReader,
    texts: Sequence[Iterable[str]] = (),
    held_out: Iterable[str] = (),
) -> Punctuator | None:
    """Learn from sets of transcripts and from other texts, or return `None` if they teach nothing.

    Lines of `texts` that repeat the `held_out` transcripts are left out, so their score is honest.
    """
    policy, lines = reader.policy, list[Line]()
    has_marks, has_case = list[bool](), list[bool]()
    held_out_runs = {run for text in held_out for run in _runs(reader.read(text))} if texts else ()
    sources, seen = [*transcripts, *texts], set[tuple[str, ...]]()
    for number, source in enumerate(sources):
        max_words = (MAX_WORDS - sum(map(len, lines))) // (len(sources) - number)
        excluded = held_out_runs if number >= len(transcripts) else ()
        new = _read_source(source, reader, max_words, excluded, seen)
        lines += new
        has_marks += [_has_marks(new)] * len(new)
        has_case += [_has_case(new)] * len(new)
    owned = _with_owners(lines)
    marked = list(itertools.compress(owned, has_marks))
    cased = list(itertools.compress(owned, has_case))
    known = _common_marks(marked)
    if not (cased or (known and policy.punctuation == "drop")):
        return None

    capital_after = _marks_before_capitals(cased)
    stops = _sentence_ends(marked, known, capital_after)
    conventions = Conventions(
        capital_after=tuple(sorted(capital_after)),
        forms=_usual_forms(cased, capital_after | stops),
        digraphs=tuple(_digraphs(cased)),
    )
    capitals = _train(_case_examples(cased, capital_after | stops))
    if not known or policy.punctuation == "keep":
        return Punctuator(conventions, capitals=capitals)
    marked = [_with_known_marks(line, known) for line in marked]
    sentences = list(_split_sentences(marked, stops))
    lengths = sorted(len(line.words) for line in marked)
    num_inner = len(sentences) - sum(line.words[-1].mark in stops for line in marked)
    counted = {
        "opened": _opened_marks(sentences),
        "utterance_words": lengths[len(lengths) * 9 // 10],
        "inner_stop_share": num_inner / max(len(sentences), 1),
    }
    return Punctuator(
        conventions.model_copy(update=counted),
        gaps=_train(_gap_examples(marked, stops)),
        stops=_train(
            Example(features.sentence_features(_keys(words)), words[-1].mark, [min(owners)])
            for words, owners in sentences
        ),
        capitals=capitals,
    )


def _train(examples: Iterator[Example]) -> Classifier | None:
    first = next(examples, None)
    return first and Classifier.train(itertools.chain([first], examples), features.place_in_window)


def _window(owners: Sequence[int], i: int) -> list[int]:
    """Return the owners of the words that the features of word `i` describe."""
    return [owners[(i + offset) % len(owners)] for offset in features.WINDOW.values()]


def _keys(line: Line) -> list[str]:
    return [word.word for word in line]


def _runs(line: Line) -> Iterator[tuple[str, ...]]:
    """Yield each long run of a line's words, or all of a short line."""
    words = tuple(_keys(line))
    return (words[i : i + _COPY_WORDS] for i in range(max(len(words) - _COPY_WORDS, 0) + 1))


def _read_source(
    source: Iterable[str],
    reader: LabelReader,
    max_words: int,
    excluded: Collection[tuple[str, ...]],
    seen: set[tuple[str, ...]],
) -> list[Line]:
    """Label a source's lines, each of them once. Return none if they have nothing to teach."""
    lines, num_words = list[Line](), 0
    for text in source:
        line = reader.read(text)[: max_words - num_words]
        written = tuple(word.form + word.mark for word in line)
        if not line or written in seen or (excluded and any(r in excluded for r in _runs(line))):
            continue
        seen.add(written)
        lines.append(line)
        is_probed = num_words < _PROBE_WORDS <= num_words + len(line)
        num_words += len(line)
        if num_words >= max_words or (is_probed and not (_has_marks(lines) or _has_case(lines))):
            break
    return lines if _has_marks(lines) or _has_case(lines) else []


def _is_common(count: int, lines: Sequence[Line]) -> bool:
    return count >= max(_MIN_LINE_SHARE * len(lines), _MIN_MARK_COUNT)


def _has_marks(lines: Sequence[Line]) -> bool:
    return _is_common(sum(any(word.mark for word in line) for line in lines), lines)


def _has_case(lines: Sequence[Line]) -> bool:
    """Return whether enough of the lines mix capitals with small letters."""
    mixed = sum(_has_capital(line) and not _is_shouted(line) for line in lines)
    return _is_common(mixed, lines)


def _has_capital(line: Line) -> bool:
    return any(word.form != word.word for word in line)


def _is_shouted(line: Line) -> bool:
    return "".join(word.form for word in line).isupper()


def _with_owners(lines: Sequence[Line]) -> list[_OwnedLine]:
    if not lines:
        return []
    # The prefix keeps a word such as <s> from being taken for the indexer's own.
    tokens = WordIndexer().encode([f"={word.word}" for word in line] for line in lines)
    owners = iter(sentence_owners(tokens).tolist())
    return [_OwnedLine(line, list(itertools.islice(owners, len(line) + 2))[1:-1]) for line in lines]


def _common_marks(lines: Sequence[_OwnedLine]) -> set[str]:
    counts = Counter(word.mark for line in lines for word in line.words if word.mark)
    return {mark for mark, count in counts.most_common(_MAX_MARKS) if count >= _MIN_MARK_COUNT}


def _with_known_marks(line: _OwnedLine, known: Collection[str]) -> _OwnedLine:
    """Replace a rare mark, such as ?!, by its first character, or else by none."""

    def simplify(word: LabelledWord) -> LabelledWord:
        return word._replace(mark=word.mark[0] if word.mark[0] in known else "")

    words = [word if not word.mark or word.mark in known else simplify(word) for word in line.words]
    return _OwnedLine(words, line.owners)


def _in_context(lines: Sequence[_OwnedLine]) -> Iterator[tuple[str, _OwnedLine, int]]:
    """For each word that has case, yield the mark before it or `START`, and its place."""
    for line in lines:
        if not _is_shouted(line.words):
            for i, word in enumerate(line.words):
                if word.word != word.word.upper():
                    yield line.words[i - 1].mark if i else START, line, i


def _marks_before_capitals(lines: Sequence[_OwnedLine]) -> set[str]:
    """Return the marks that a capital usually follows, and `START` if lines begin with one."""
    votes = Counter[str]()
    for before, line, i in _in_context(lines):
        votes[before] += 1 if _has_capital(line.words[i : i + 1]) else -1
    # If each line is one sentence, only the next line shows what follows a full stop.
    across = Counter[str]()
    for line, following in itertools.pairwise(lines):
        across[line.words[-1].mark] += 1 if _has_capital(following.words[:1]) else -1
    return {
        mark
        for mark in filter(None, {*votes, *across})
        if (votes[mark] if abs(votes[mark]) >= _MIN_MARK_COUNT else votes[mark] + across[mark]) > 0
    }


def _sentence_ends(
    lines: Sequence[_OwnedLine], known: Collection[str], capital_after: Collection[str]
) -> set[str]:
    """Return the marks that end sentences: a capital follows them, or they often end a line."""
    counts = Counter(word.mark for line in lines for word in line.words)
    at_ends = Counter(line.words[-1].mark for line in lines)
    shares = {mark: at_ends[mark] / counts[mark] for mark in known}
    threshold = 0.5 * max(shares.values(), default=0)
    return {mark for mark in known if mark in capital_after or shares[mark] > threshold}


def _usual_forms(lines: Sequence[_OwnedLine], starts: Collection[str]) -> dict[str, str]:
    """Find the words that have a capital even where no sentence starts, in alphabetical order."""
    forms: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for before, line, i in _in_context(lines):
        word = line.words[i]
        if before not in starts or (not word.form.istitle() and word.form[1:] != word.word[1:]):
            forms[word.word][word.form] += 1
    # Of two forms that are as common, the one with fewer capitals sorts last.
    usual = {word: max(counts, key=lambda f: (counts[f], f)) for word, counts in forms.items()}
    return {word: usual[word] for word in sorted(usual) if usual[word] != word}


def _digraphs(lines: Sequence[_OwnedLine]) -> list[str]:
    """Find the pairs of letters that several words begin with in capitals, as Dutch IJs does."""
    votes = Counter[str]()
    forms = {word.form for line in lines for word in line.words}
    for form in forms:
        if form[0].isupper() and form[2:].islower():
            votes[form[:2].lower()] += 1 if form[1].isupper() else -1
    return sorted(pair for pair, count in votes.items() if count >= _MIN_MARK_COUNT)


def _case_examples(lines: Sequence[_OwnedLine], starts: Collection[str]) -> Iterator[Example]:
    for before, line, i in _in_context(lines):
        first = max(i - 1, 0)
        context = features.case_features(_keys(line.words[first : i + 2]), i - first)
        if before not in starts:
            label = YES if line.words[i].form[0] != line.words[i].word[0] else NO
            yield Example(context, label, _window(line.owners, i))
    if lines:  # There must be an example even if every line is a single word.
        yield Example([], NO, _window([0], 0))


def _gap_examples(lines: Sequence[_OwnedLine], stops: Collection[str]) -> Iterator[Example]:
    """Label the place after each word.

    The end of a line is an example twice: as the end of a recording, and, with the next line after
    it, as a place in a long one.
    """
    running = [word.word for line in lines for word in line.words]
    owners = [owner for line in lines for owner in line.owners]
    position = 0
    for line in lines:
        for word in line.words:
            label, window = STOP if word.mark in stops else word.mark, _window(owners, position)
            if position + 1 < len(running):
                context = features.gap_features(running, position, word.is_joined)
                yield Example(context, label, window)
            position += 1
        yield Example(features.gap_features([word.word], 0, False), label, window)


def _split_sentences(lines: Sequence[_OwnedLine], stops: Collection[str]) -> Iterator[_OwnedLine]:
    """Yield each sentence, or the part of it that is in its last line."""
    for words, owners in lines:
        ends = [i + 1 for i, word in enumerate(words) if word.mark in stops]
        for start, end in itertools.pairwise([0, *ends]):
            yield _OwnedLine(words[start:end], owners[start:end])


def _opened_marks(sentences: Sequence[_OwnedLine]) -> tuple[str, ...]:
    votes = Counter[str]()
    for words, _ in sentences:
        if words[-1].mark[0] in OPENING_MARKS:
            votes[words[-1].mark] += 1 if any(word.opens for word in words) else -1
    return tuple(sorted(+votes))
