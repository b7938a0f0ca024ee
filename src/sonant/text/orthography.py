"""Deciding from a text which of its marks are letters, and which are punctuation.

A mark may be both, as `!` is in Khoekhoe, so each side of a word is decided by itself. The
evidence is where the mark stands, and whether the words that have it also occur without it.

Inferring a text policy from transcripts, so that it changes no word that is spelt correctly.
"""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sonant.text.characters import (
    APOSTROPHES,
    EdgeApostrophe,
    WordCounts,
    WordMarks,
    can_be_edge_letter,
    drop_ignored_marks,
    drop_quotation_marks,
    find_edge_apostrophes,
    find_quotations,
    homoglyph_replacements,
    is_mark,
    split_mark_runs,
    straighten_quotes,
)
from sonant.text.normalizer import (
    PLACEHOLDER,
    TAG,
    LetterCase,
    TextPolicy,
    detect_vocabulary_case,
    is_tag_label,
    normalize_brackets,
    tag_content,
    touches_word,
)
from sonant.utils.settings import RawConfig

MIN_WORDS_TO_INFER = 1000
"""In fewer, the absence of something says nothing about the orthography."""

_MAX_WORD_LENGTH = 80
_VOWELS = "aeiouyæøœɑɐɒəɛɜɨɪɔʉʊʌɯɤıᵻаеиоуыэюяәөүӕ"
_LENGTH_MARKS = ":·‧"
_SENTENCE_ENDS = ".?!|"
_CLICKS = "!|‖/"  # They begin syllables, and never end them.
# As punctuation, these stand on both sides of a phrase. This many with no partner are no slip.
_PAIRED = {'"': 2, "”": 2, "/": 2, "*": 5, "_": 5}
_UNCERTAIN_MARK = re.compile(r"\?(?:(?<=[(\[]\?)|(?=[)\]]))")  # As in word(?), (?word) and (word?).
_COMMAS = ",;"
_APOSTROPHE = re.compile(f"[{APOSTROPHES}]")
_ANY_MARKS = WordMarks(initial="", final="", separators="")


class _MarkUse(NamedTuple):
    """A mark at the edge of a word."""

    word: str
    """In small letters, without the marks at its edges."""
    is_mid_sentence: bool
    """Whether the sentence plainly runs on across it."""


class MarkStats:
    """How the marks of a text are used. Its lines have no tags, and keep their case."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._apostrophe_lines = [line for line in lines if _APOSTROPHE.search(line)]
        # What could be a letter counts as one for now.
        initial, final = APOSTROPHES + _CLICKS + "?", APOSTROPHES + _LENGTH_MARKS
        lines = [
            drop_quotation_marks(_UNCERTAIN_MARK.sub("", line), initial, final) for line in lines
        ]
        self.words = Counter[str]()
        """As they are written, without the marks at their edges."""
        self._initial: defaultdict[str, Counter[_MarkUse]] = defaultdict(Counter)
        self._final: defaultdict[str, Counter[_MarkUse]] = defaultdict(Counter)
        self._inner: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        # Every mark before a word and after one, even where another mark stands between.
        self._before, self._after = Counter[str](), Counter[str]()
        tokens = Counter(" ".join(lines).split())
        marked: dict[str, list[str]] = {}
        for token, count in tokens.items():
            if token.isalpha():
                self.words[token] += count
            elif any(map(str.isalpha, token)):
                runs = split_mark_runs(drop_ignored_marks(token))
                self.words["".join(runs[1:-1])] += count
                self._count_inner(runs, count)
                if runs[0] or runs[-1]:
                    marked[token] = runs
                    self._before.update(dict.fromkeys(runs[0], count))
                    self._after.update(dict.fromkeys(runs[-1], count))
        self._counts = Counter[str]()
        for word, count in self.words.items():
            self._counts[word.lower()] += count
        self._total = self.words.total()
        for line in lines if marked else ():
            self._count_edges(line, marked)

    def _count_inner(self, runs: list[str], count: int) -> None:
        for before, marks, after in zip(runs[1::2], runs[2::2], runs[3::2], strict=False):
            is_inside = len(set(marks)) == 1 and not _ANY_MARKS.splits_words(
                before[-1], marks, after[0]
            )
            if is_inside and before.strip("'") and not (before[-1] + after[0]).isdigit():
                self._inner[marks[0]][before, after] += count

    def _count_edges(self, line: str, marked: dict[str, list[str]]) -> None:
        tokens, is_upper = line.split(), line.isupper()
        for at, token in enumerate(tokens):
            if not (runs := marked.get(token)):
                continue
            word = "".join(runs[1:-1]).lower()
            if (start := runs[0]) and not start.endswith("--"):
                follows_word = at > 0 and not is_mark(tokens[at - 1][-1])
                self._initial[start[-1]][_MarkUse(word, follows_word)] += 1
            if (end := runs[-1]) and not end.startswith("--"):
                following = tokens[at + 1] if at + 1 < len(tokens) else ""
                letter = next(filter(str.isalpha, following), "")
                runs_on = bool(letter) and (is_upper or not letter.isupper())
                has_own_stop = end.lstrip(end[0])[:1] in (".", ",")
                self._final[end[0]][_MarkUse(word, runs_on or has_own_stop)] += 1

    def separators(self) -> str:
        """The marks that are typed between words with no space."""
        marks = [mark for mark in _COMMAS if not self._is_frequent_letter(mark)]
        for mark in ".?!:":  # Where a sentence ends and the space is missing, a capital follows.
            sides = self._inner[mark]
            if sides and all(left[-2:].islower() and right.istitle() for left, right in sides):
                marks += [mark] * (len(self._final[mark]) > len(sides))
        # A text that never has a hyphen, as LibriSpeech has none, writes compounds apart.
        if self._total >= MIN_WORDS_TO_INFER and not self._inner["-"]:
            marks.append("-")
        return "".join(marks)

    def _is_frequent_letter(self, mark: str) -> bool:
        """The comma is the glottal stop of SENĆOŦEN. Mostly, it is only a space that is missing."""
        sides = self._inner[mark]
        whole_words = sum(
            count for (_, right), count in sides.items() if right.lower() in self._counts
        )
        return sides.total() >= max(5, 0.1 * self._total) and whole_words < 0.25 * sides.total()

    def initial_marks(self) -> str:
        return "".join(filter(self._is_initial_letter, sorted(self._initial)))

    def _is_initial_letter(self, mark: str) -> bool:
        uses, finals = self._initial[mark], self._final[mark]
        if not uses or mark in _COMMAS or not can_be_edge_letter(mark):
            return False
        if mark == "=" and self._is_used_inside(mark):
            return True
        # Many words differ only in a click or a tone mark, which can make it look optional.
        is_common = uses.total() >= max(8, 0.03 * self._total) and _mid_sentence_share(uses) > 0.5
        if (mark in "*_" or not is_common) and self._is_mostly_optional(uses):
            return False
        if mark in _PAIRED and (mark not in _CLICKS or self._after[mark]):
            return self._is_unpaired(mark, uses, self._after)
        if mark in "-=":  # As dashes, they begin what someone says.
            return _mid_sentence_share(uses) > 0.5
        return uses.total() >= 0.05 * finals.total()  # Or they are spaces on the wrong side.

    def final_marks(self) -> str:
        return "".join(filter(self._is_final_letter, sorted(self._final)))

    def _is_final_letter(self, mark: str) -> bool:
        uses = self._final[mark]
        if not uses or not can_be_edge_letter(mark):
            return False
        if mark in _COMMAS:
            return self._is_frequent_letter(mark)
        if mark in _CLICKS and self._is_initial_letter(mark):
            return False
        if mark in _PAIRED:
            is_unpaired = self._is_unpaired(mark, uses, self._before)
            return is_unpaired and not self._is_mostly_optional(uses)
        if mark != "-" and self._is_used_inside(mark):
            return self._is_also_final_letter(mark)
        if self._is_mostly_optional(uses):
            return False
        if mark in "-=":
            return _mid_sentence_share(uses) > 0.5
        # Length and the glottal stop may occur only at the ends of words, after a vowel.
        after_vowels = sum(count for use, count in uses.items() if _ends_in_vowel(use.word))
        if after_vowels < 0.9 * uses.total() or uses.total() < 0.03 * self._total:
            return False
        words = len({use.word for use in uses})
        if mark in _LENGTH_MARKS:
            return words >= 2 and _mid_sentence_share(uses) >= 0.5
        return mark == "?" and words >= 5 and _mid_sentence_share(uses) >= 0.6

    def _is_also_final_letter(self, mark: str) -> bool:
        """For a mark that is a letter inside words. If it is used both ways, it is kept."""
        uses, preceding = self._final[mark], {left[-1].lower() for left, _ in self._inner[mark]}
        other_stops = (self._final[stop] for stop in ".,?!" if stop != mark)
        may_end_sentence = mark in _CLICKS or (mark in _SENTENCE_ENDS and any(other_stops))
        likely = sum(
            count
            for use, count in uses.items()
            if (mark == "=" or use.word[-1] in preceding or _ends_in_vowel(use.word))
            and (use.is_mid_sentence or not may_end_sentence)
        )
        return likely >= 0.25 * uses.total()

    def _is_used_inside(self, mark: str) -> bool:
        """Abbreviations, such as Finnish EU:n, do not count."""
        inside = sum(
            count
            for (left, right), count in self._inner[mark].items()
            if not ((left.isupper() and len(left) > 1 and right.islower()) or left.isdigit())
        )
        inside += self._initial[mark].total() if mark == "?" else 0
        return inside > 0 and inside >= max(0.15 * self._final[mark].total(), 0.002 * self._total)

    def _is_unpaired(self, mark: str, uses: Counter[_MarkUse], opposite: Counter[str]) -> bool:
        partners = sum(opposite[other] for other in ('"“”„' if mark in '"”' else mark))
        return uses.total() >= max(_PAIRED[mark], 5 * partners, 0.01 * self._total)

    def _is_mostly_optional(self, uses: Counter[_MarkUse]) -> bool:
        """Whether the words that have a mark occur as often without it, as with punctuation."""
        marked = Counter[str]()
        for use, count in uses.items():
            marked[use.word] += count
        optional = sum(count for word, count in marked.items() if self._counts[word] >= 2 * count)
        return optional > 0.5 * uses.total()

    def apostrophes(self, initial: str, final: str, is_known: bool) -> tuple[str, str]:
        """Those that are letters at the start of words, even where they could open a quotation,
        and those that are letters at the end.

        `initial` and `final` are the other marks that are letters there. `is_known` says that the
        straight apostrophe is a letter, as an alphabet may.
        """
        pairs: list[tuple[str, EdgeApostrophe, EdgeApostrophe]] = []
        unpaired: list[tuple[str, EdgeApostrophe]] = []
        for line in self._apostrophe_lines:
            found = find_quotations(line, initial, final)
            pairs += [(line, *pair) for pair in found]
            paired = {mark for pair in found for mark in pair}
            marks = find_edge_apostrophes(line, initial, final)
            unpaired += [(line, mark) for mark in marks if not (mark in paired or mark.is_quote)]
        votes = self._count_votes(pairs, unpaired)
        is_letter = sum(votes.values()) >= 0 if votes else len(unpaired) >= 0.02 * self._total
        is_letter = is_known or (is_letter and bool(pairs or unpaired))
        # A text may keep one shape for quotations, and another for the letter.
        curly = [mark for mark in "‘’" if (votes[mark] >= 0 if mark in votes else is_letter)]
        if is_known and not any(closer.is_quote for _, _, closer in pairs):
            curly = [mark for mark in "‘’" if votes.get(mark, 0) > -2]
        is_straight_a_letter = is_letter or votes.get("'", -1) >= 0
        opening = "".join(["'"] * bool(is_straight_a_letter or curly) + curly)
        ends_words = sum(not mark.is_opening for _, mark in unpaired) >= max(0.02 * self._total, 2)
        return opening, APOSTROPHES if opening or ends_words else ""

    def _count_votes(
        self,
        pairs: Sequence[tuple[str, EdgeApostrophe, EdgeApostrophe]],
        unpaired: Sequence[tuple[str, EdgeApostrophe]],
    ) -> dict[str, float]:
        """For each shape of opening mark: the pairs like letters, less those like quotations."""
        alone = {(mark.is_opening, _word_at(line, mark)) for line, mark in unpaired}
        first_letters = {word[:1] for opens, word in alone if opens}
        # In don't and it's a consonant follows. After a glottal stop or an ejective, a vowel does.
        inner = [
            _is_vowel(part[0])
            for word in self._counts
            for part in word.strip("'").split("'")[1:]
            if part
        ]
        may_be_glottal = 2 * sum(inner) >= len(inner)
        is_everywhere = len(unpaired) >= max(8, 0.05 * self._total, 2 * len(pairs))
        votes: defaultdict[str, float] = defaultdict(float)
        for line, opener, closer in pairs:
            shape = line[opener.start]
            if opener.is_quote or closer.is_quote:
                votes[shape] -= 0.5  # It is dropped in any case, but shows that quotes are in use.
                continue
            first, last = _word_at(line, opener), _word_at(line, closer)
            evidence = ((True, first) in alone) + ((False, last) in alone)
            evidence -= sum(self._is_usually_unmarked(word) for word in {first, last})
            is_glottal = may_be_glottal and _is_vowel(first[:1] or " ")
            looks_like_letter = (
                is_everywhere or is_glottal or first[:1] in first_letters or shape == "’"
            )
            votes[shape] += 1 if (evidence > 0 if evidence else looks_like_letter) else -1
        return dict(votes)

    def _is_usually_unmarked(self, word: str) -> bool:
        marked = sum(self._counts[form] for form in (f"'{word}", f"{word}'", f"'{word}'"))
        return self._counts[word] >= max(marked, 1)


def _word_at(line: str, mark: EdgeApostrophe) -> str:
    """The word that an apostrophe touches, in small letters and without marks at its edges."""
    if mark.is_opening:
        words = line[mark.end : mark.end + _MAX_WORD_LENGTH].split()[:1]
    else:
        words = line[max(mark.start - _MAX_WORD_LENGTH, 0) : mark.start].split()[-1:]
    word = straighten_quotes("".join(words)).lower()
    return word.strip("'" + "".join(filter(is_mark, word)))


def _mid_sentence_share(uses: Counter[_MarkUse]) -> float:
    return sum(count for use, count in uses.items() if use.is_mid_sentence) / uses.total()


def _ends_in_vowel(word: str) -> bool:
    letters = [letter for letter in word[-4:] if not unicodedata.combining(letter)]
    return bool(letters) and _is_vowel(letters[-1])


@cache
def _is_vowel(letter: str) -> bool:
    return unicodedata.normalize("NFD", letter)[0] in _VOWELS


USER_POLICY_KEYS = ("punctuation", "tags", "alphabet")
"""The keys of a text policy that are the user's choice, and are never inferred."""
MAX_SAMPLE_LINES = 50_000
"""A longer text is judged by this many of its lines."""

_MAX_TAG_LABELS = 200
_TURKIC_I = re.compile("İ|ı(?![\u0300-\u036f])")  # Under an accent, ı is only an i without its dot.
# In small letters these need a hyphen: ár nAthair is ár n-athair, and nathair is another word.
_IRISH_PREFIX = re.compile(r"[nt][AEIOUÁÉÍÓÚ](?:(?<=\b[Aa]n t.)|(?<=[Aar] n.))")
_IN_ROUND_BRACKETS = re.compile(r"\([^()\n]{1,40}\)")


def infer_policy(
    texts: Sequence[str],
    given: Mapping[str, Any] | None = None,
    usual_case: LetterCase = "lower",
    earlier: TextPolicy | None = None,
) -> TextPolicy:
    """A policy that has the keys that are `given`, and whatever else suits the texts.

    `usual_case` holds unless case tells letters apart. `earlier` is the policy of a model that is
    to learn the texts, whose letters stay letters.
    """
    given, earlier = dict(given or {}), earlier or TextPolicy()
    policy = TextPolicy.parse({"case": usual_case, "version": 2} | given)
    if policy.version == 1:
        return policy
    lines = _without_tags(texts := sample_lines(texts), policy)
    if tags := _infer_tags(texts, lines, earlier):
        policy = TextPolicy.parse(policy.dump() | tags | given)
        lines = _without_tags(texts, policy)
    usage, alphabet = MarkStats(lines), [letter.lower() for letter in policy.alphabet]
    inferred = _infer_marks(usage, lines, alphabet, earlier)
    inferred["dotless_i"] = "ı" in alphabet or _has_dotless_i(usage.words, lines)
    if usage.words.total() < MIN_WORDS_TO_INFER and earlier.version > 1:  # Too few to overrule it.
        unused = "".join(mark for mark in earlier.separators if mark not in "".join(usage.words))
        inferred["separators"] = _union(inferred["separators"], unused)
        inferred["dotless_i"] |= earlier.dotless_i
    if _is_case_significant(usage.words, lines, inferred["replace"]):
        inferred["case"] = "keep"
    elif policy.case == "lower":
        prefixed = _IRISH_PREFIX.findall("\n".join(lines))
        inferred["replace"] = inferred["replace"] | {pair: "-".join(pair) for pair in prefixed}
    return TextPolicy.parse(policy.dump() | inferred | given)


def _infer_tags(texts: Sequence[str], spoken: Sequence[str], earlier: TextPolicy) -> RawConfig:
    """The keys that say what is a tag, where the usual values would be wrong."""
    keys: RawConfig = {}
    if labels := [*earlier.tag_labels, *_infer_tag_labels(spoken)]:
        keys["tag_labels"] = list(dict.fromkeys(labels))
    if earlier.brackets == "speech" or _is_mostly_bracketed(texts, spoken):
        keys["brackets"] = "speech"
    return keys


def _infer_marks(
    usage: MarkStats, lines: Sequence[str], alphabet: Sequence[str], earlier: TextPolicy
) -> RawConfig:
    """The keys that say which marks are letters, and which letters are look-alikes."""
    initial = _union(usage.initial_marks(), earlier.initial_marks)
    final = _union(usage.final_marks(), earlier.final_marks)
    table = (
        homoglyph_replacements(_with_final_marks(usage.words, lines, final), alphabet)
        or earlier.replace
    )
    # A letter that becomes an apostrophe shows that apostrophes are letters where it stands.
    is_known = any(table.get(word[0]) == "'" and word[0].isalpha() for word in usage.words)
    opening, closing = usage.apostrophes(initial, final, is_known or bool({"'", "’"} & {*alphabet}))
    if "’" in alphabet and "'" not in alphabet:
        table = {typed: "’" for typed, meant in table.items() if meant == "'"} | {"'": "’"}
    return {
        "initial_marks": _union(initial, opening),
        "final_marks": _union(final, closing),
        "separators": usage.separators(),
        "replace": table,
    }


def policy_for_vocabulary(
    words: Sequence[str], texts: Sequence[str], given: Mapping[str, Any]
) -> TextPolicy:
    """The policy under which texts match a vocabulary that was normalised elsewhere."""
    spelt = [word for word in words if word and not TAG.fullmatch(word)]

    def marks_at(edge: int) -> str:
        found = Counter(word[edge] for word in spelt if is_mark(word[edge]))
        return "".join(
            mark
            for mark in filter(can_be_edge_letter, sorted(found))
            if found[mark] > 0.005 * len(spelt)
        )

    dotless_i = _has_dotless_i(Counter(spelt))
    known = TextPolicy(
        initial_marks=marks_at(0), final_marks=marks_at(-1), dotless_i=dotless_i, version=2
    )
    settings: RawConfig = {"case": detect_vocabulary_case(words)}
    if len(spelt) >= MIN_WORDS_TO_INFER or any("-" in word for word in spelt):
        settings["separators"] = MarkStats(spelt).separators()
    return infer_policy(texts, settings | dict(given), earlier=known)


def sample_lines(texts: Sequence[str], most: int = MAX_SAMPLE_LINES) -> Sequence[str]:
    """All of them, or as many as are enough to judge by, at even distances."""
    return texts[:: len(texts) // (most + 1) + 1]


def _union(marks: str, others: str) -> str:
    return "".join(dict.fromkeys(marks + others))


def _without_tags(texts: Iterable[str], policy: TextPolicy) -> list[str]:
    """With their case and their punctuation, but without tags."""
    keys = {"case": "keep", "punctuation": "keep", "tags": "drop", "replace": {}}
    return list(map(TextPolicy.parse(policy.dump() | keys).apply, texts))


def _with_final_marks(words: WordCounts, lines: Sequence[str], final: str) -> WordCounts:
    """The words, some of them again with the mark that is their last letter."""
    if not (marks := re.escape(final.replace("-", ""))):
        return words
    return Counter(words) + Counter(re.findall(rf"\w+[{marks}]", "\n".join(lines)))


def _is_mostly_bracketed(texts: Sequence[str], spoken: Sequence[str]) -> bool:
    """As when each transcript is in the square brackets of a phonetic transcription."""
    whole = {text for text, rest in zip(texts, spoken, strict=True) if text[:1] == "[" and not rest}
    return sum(not is_tag_label(tag_content(text)) for text in whole) > 0.5 * len(set(texts))


def _infer_tag_labels(lines: Sequence[str]) -> list[str]:
    """Phrases that stand in round brackets again and again, and whose words are never said."""
    found, text = Counter[str](), normalize_brackets("\n".join(lines))
    # A prompt that several people read repeats its brackets too, so distinct lines are counted.
    for line in dict.fromkeys(line for line in text.split("\n") if "(" in line):
        matches = _IN_ROUND_BRACKETS.finditer(line)
        found.update(
            {tag_content(match[0]) for match in matches if not touches_word(line, *match.span())}
        )
    phrases = [
        phrase
        for phrase, count in found.most_common(_MAX_TAG_LABELS)
        if count >= 3 and any(map(str.isalpha, phrase)) and len(phrase.split()) <= 3
    ]
    outside = _IN_ROUND_BRACKETS.sub(" ", text).lower() if phrases else ""
    said = set(re.findall(r"\w+", outside))
    labels = [phrase for phrase in phrases if said.isdisjoint(re.findall(r"\w+", phrase))]
    # In small letters, xx is no Roman numeral.
    return sorted(labels + ["xx"] * ("xx" in text and "xx" in PLACEHOLDER.findall(text)))


def _has_dotless_i(words: WordCounts, lines: Iterable[str] = ()) -> bool:
    """Whether ı and İ are everyday letters, and do not just occur in a Turkish name or two."""
    letters = Counter[str]()
    first_words = {line.split(None, 1)[0].strip('.,;:!?"') for line in lines if line}
    for word, count in words.items():
        is_name = word.istitle() and word not in first_words
        letters["plain"] += count * word.count("i")
        letters["turkic"] += count * len(_TURKIC_I.findall(word)) * (not is_name)
    if not letters["turkic"] or letters["turkic"] < 0.1 * letters.total():
        return False
    # Some who write ı still type I for the capital of i.
    votes = sum(
        (word.replace("I", "ı").replace("İ", "i").lower() in words)
        - (word.replace("İ", "i").lower() in words)
        for word in words
        if "I" in word
    )
    return votes >= 0


def _is_case_significant(
    words: WordCounts, lines: Sequence[str], replaced: Mapping[str, str]
) -> bool:
    """As in SAMPA and in Harvard-Kyoto, where capitals stand anywhere in a word."""
    unlike_names = Counter[str]()
    like_names: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for word, count in words.items():
        if word.islower() or word.isupper() or word.istitle():
            continue
        for at, (first, second) in enumerate(itertools.pairwise(word), 1):
            if first.islower() and second.isupper() and second not in replaced and second != "Ӏ":
                rest = word[at:]
                is_name = len(rest) > 2 and (rest.istitle() or rest.isupper())
                (like_names[second] if is_name else unlike_names)[rest if is_name else word] += (
                    count
                )
                break
    # Zulu and Irish put prefixes before names: isiZulu, nGaeilge. Such words count only if many of
    # them have the same capital, as when N is typed for ŋ, and sentences do not begin with one.
    capitalised = sum(line.lstrip("'‘’\"")[:1].isupper() for line in lines)
    evidence = [unlike_names]
    if capitalised < 0.5 * len(lines):
        evidence.append(max(like_names.values(), key=len, default=Counter()))
    least = 0.05 * sum(words.values())
    return any(len(found) >= 3 and found.total() >= least for found in evidence)
