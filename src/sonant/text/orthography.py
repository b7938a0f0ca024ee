"""Inferring a `TextPolicy` from transcripts, so that it changes no correctly spelt word.

The hard part, which `MarkStats` does, is to decide which marks are letters and which are
punctuation. A mark may be both, as `!` is in Khoekhoe, so each side of a word is decided by itself.
The evidence is where the mark stands, and whether the words that have it also occur without it.
"""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sonant.text import characters, normalizer
from sonant.text.characters import APOSTROPHES, EdgeApostrophe, WordCounts, is_mark
from sonant.text.normalizer import LetterCase, TextPolicy, tag_content
from sonant.utils.settings import RawConfig

MIN_WORDS_TO_INFER = 1000
"""In a text of fewer words, the absence of a mark says nothing about the orthography."""
USER_POLICY_KEYS = ("punctuation", "tags", "alphabet")
"""The keys of a text policy that are the user's choice, and are never inferred."""
MAX_SAMPLE_LINES = 50_000
"""A longer text is judged by a sample of this many lines."""

_MAX_WORD_LENGTH = 80
_VOWELS = "aeiouyæøœɑɐɒəɛɜɨɪɔʉʊʌɯɤıᵻаеиоуыэюяәөүӕ"
_LENGTH_MARKS = ":·‧"
_SENTENCE_ENDS = ".?!|"
_CLICKS = "!|‖/"  # They begin syllables, and never end them.
# As punctuation, these come in pairs. Each maps to how many unpaired ones show it to be a letter.
_PAIRED = {'"': 2, "”": 2, "/": 2, "*": 5, "_": 5}
_UNCERTAIN_MARK = re.compile(r"\?(?:(?<=[(\[]\?)|(?=[)\]]))")  # As in word(?), (?word) and (word?).
_COMMAS = ",;"
_APOSTROPHE = re.compile(f"[{APOSTROPHES}]")
_ANY_MARKS = characters.WordMarks(initial="", final="", separators="")
_MAX_TAG_LABELS = 200
_TURKIC_I = re.compile("İ|ı(?![\u0300-\u036f])")  # Under an accent, ı is only an i without its dot.
# In small letters these need a hyphen: ár nAthair is ár n-athair, and nathair is another word.
_IRISH_PREFIX = re.compile(r"[nt][AEIOUÁÉÍÓÚ](?:(?<=\b[Aa]n t.)|(?<=[Aar] n.))")
_IN_ROUND_BRACKETS = re.compile(r"\([^()\n]{1,40}\)")


def infer_policy(
    texts: Sequence[str],
    overrides: Mapping[str, Any] | None = None,
    default_case: LetterCase = "lower",
    earlier: TextPolicy | None = None,
) -> TextPolicy:
    """Infer the text policy that suits some texts, keeping the keys that `overrides` sets.

    `default_case` applies unless case tells letters apart. `earlier` is the policy of a model that
    will be fine-tuned on the texts. Marks that are letters for that model stay letters.
    """
    overrides, earlier = dict(overrides or {}), earlier or TextPolicy()
    policy = TextPolicy.parse({"case": default_case, "version": 2} | overrides)
    if policy.version == 1:
        return policy
    texts = sample_lines(texts)
    lines = _without_tags(texts, policy)
    if tags := _infer_tags(texts, lines, earlier):
        policy = TextPolicy.parse(policy.dump() | tags | overrides)
        lines = _without_tags(texts, policy)
    stats, alphabet = MarkStats(lines), [letter.lower() for letter in policy.alphabet]
    inferred = _infer_marks(stats, lines, alphabet, earlier)
    inferred["dotless_i"] = "ı" in alphabet or _has_dotless_i(stats.words, lines)
    if stats.words.total() < MIN_WORDS_TO_INFER and earlier.version > 1:  # Too few to overrule it.
        unused = "".join(mark for mark in earlier.separators if mark not in "".join(stats.words))
        inferred["separators"] = _union(inferred["separators"], unused)
        inferred["dotless_i"] |= earlier.dotless_i
    if _is_case_significant(stats.words, lines, inferred["replace"]):
        inferred["case"] = "keep"
    elif policy.case == "keep":
        inferred["capital_prefixes"] = _capital_prefixes(stats.words, earlier)
    elif policy.case == "lower":
        prefixed = _IRISH_PREFIX.findall("\n".join(lines))
        inferred["replace"] = inferred["replace"] | {pair: "-".join(pair) for pair in prefixed}
    return TextPolicy.parse(policy.dump() | inferred | overrides)


def _infer_tags(texts: Sequence[str], spoken: Sequence[str], earlier: TextPolicy) -> RawConfig:
    """Infer the keys that say what is a tag, where their defaults would be wrong."""
    keys: RawConfig = {}
    if labels := [*earlier.tag_labels, *_infer_tag_labels(spoken)]:
        keys["tag_labels"] = list(dict.fromkeys(labels))
    if earlier.brackets == "speech" or _is_mostly_bracketed(texts, spoken):
        keys["brackets"] = "speech"
    return keys


def _infer_marks(
    stats: "MarkStats", lines: Sequence[str], alphabet: Sequence[str], earlier: TextPolicy
) -> RawConfig:
    """Infer the keys that say which marks are letters, and which letters are look-alikes."""
    initial = _union(stats.initial_marks(), earlier.initial_marks)
    final = _union(stats.final_marks(), earlier.final_marks)
    words = _with_final_marks(stats.words, lines, final)
    table = characters.homoglyph_replacements(words, alphabet) or earlier.replace
    if not alphabet:
        table = characters.keep_chillus(table, earlier.replace)
    # A letter that becomes an apostrophe shows that apostrophes are letters where it stands.
    is_known = any(table.get(word[0]) == "'" and word[0].isalpha() for word in stats.words)
    opening, closing = stats.apostrophes(initial, final, is_known or bool({"'", "’"} & {*alphabet}))
    if "’" in alphabet and "'" not in alphabet:
        table = {old: "’" for old, new in table.items() if new == "'"} | {"'": "’"}
    return {
        "initial_marks": _union(initial, opening),
        "final_marks": _union(final, closing),
        "separators": stats.separators(),
        "replace": table,
    }


def policy_for_vocabulary(
    words: Sequence[str], texts: Sequence[str], overrides: Mapping[str, Any]
) -> TextPolicy:
    """Infer the policy under which texts match a vocabulary that was normalised elsewhere."""
    plain = [word for word in words if word and not normalizer.TAG.fullmatch(word)]

    def marks_at(edge: int) -> str:
        counts = Counter(word[edge] for word in plain if is_mark(word[edge]))
        marks = filter(characters.can_be_edge_letter, sorted(counts))
        return "".join(mark for mark in marks if counts[mark] > 0.005 * len(plain))

    dotless_i = _has_dotless_i(Counter(plain))
    known = TextPolicy(
        initial_marks=marks_at(0), final_marks=marks_at(-1), dotless_i=dotless_i, version=2
    )
    settings: RawConfig = {"case": normalizer.detect_vocabulary_case(words)}
    if len(plain) >= MIN_WORDS_TO_INFER or any("-" in word for word in plain):
        settings["separators"] = MarkStats(plain).separators()
    return infer_policy(texts, settings | dict(overrides), earlier=known)


def sample_lines(texts: Sequence[str], max_lines: int = MAX_SAMPLE_LINES) -> Sequence[str]:
    """Return at most `max_lines` of the texts, evenly spaced."""
    return texts[:: len(texts) // (max_lines + 1) + 1]


class _MarkUse(NamedTuple):
    """One occurrence of a mark at the edge of a word."""

    word: str
    """The word in lower case, without the marks at its edges."""
    is_mid_sentence: bool
    """Whether the sentence clearly continues across the mark."""


class MarkStats:
    """Counts how a text uses its marks, and decides from that which of them are letters.

    The lines must have no tags, and must keep their case and punctuation.
    """

    def __init__(self, lines: Sequence[str]) -> None:
        self._apostrophe_lines = [line for line in lines if _APOSTROPHE.search(line)]
        # Anything that could be a letter is treated as one while the marks are counted.
        initial, final = APOSTROPHES + _CLICKS + "?", APOSTROPHES + _LENGTH_MARKS
        lines = [_UNCERTAIN_MARK.sub("", line) for line in lines]
        lines = [characters.drop_quotation_marks(line, initial, final) for line in lines]
        self.words = Counter[str]()
        """How often each word occurs as it is written, without the marks at its edges."""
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
                runs = characters.split_mark_runs(characters.drop_ignored_marks(token))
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
        if marked:
            for line in lines:
                self._count_edges(line, marked)

    def _count_inner(self, runs: list[str], count: int) -> None:
        """Record each mark inside a word, with the letters on either side of it."""
        for before, marks, after in zip(runs[1::2], runs[2::2], runs[3::2], strict=False):
            is_separator = _ANY_MARKS.splits_words(before[-1], marks, after[0])
            is_inside = len(set(marks)) == 1 and not is_separator
            if is_inside and before.strip("'") and not (before[-1] + after[0]).isdigit():
                self._inner[marks[0]][before, after] += count

    def _count_edges(self, line: str, marked: dict[str, list[str]]) -> None:
        """Record the marks at the edges of a line's words. `marked` has those words' runs."""
        tokens, is_upper = line.split(), line.isupper()
        for i, token in enumerate(tokens):
            if token not in marked:
                continue
            start, *middle, end = marked[token]
            word = "".join(middle).lower()
            if start and not start.endswith("--"):
                follows_word = i > 0 and not is_mark(tokens[i - 1][-1])
                self._initial[start[-1]][_MarkUse(word, follows_word)] += 1
            if end and not end.startswith("--"):
                following = tokens[i + 1] if i + 1 < len(tokens) else ""
                letter = next(filter(str.isalpha, following), "")
                runs_on = bool(letter) and (is_upper or not letter.isupper())
                has_own_stop = end.lstrip(end[0])[:1] in (".", ",")
                self._final[end[0]][_MarkUse(word, runs_on or has_own_stop)] += 1

    def separators(self) -> str:
        """Return the marks that are typed between words with no space."""
        marks = [mark for mark in _COMMAS if not self._is_frequent_letter(mark)]
        for mark in ".?!:":  # Where a sentence ends and the space is missing, a capital follows.
            sides = self._inner[mark]
            joins_sentences = all(left[-2:].islower() and right.istitle() for left, right in sides)
            if sides and joins_sentences and len(self._final[mark]) > len(sides):
                marks.append(mark)
        # A text that never has a hyphen, as LibriSpeech has none, writes compounds apart.
        if self._total >= MIN_WORDS_TO_INFER and not self._inner["-"]:
            marks.append("-")
        return "".join(marks)

    def _is_frequent_letter(self, mark: str) -> bool:
        """Return whether a comma inside words is a letter, as it is in SENĆOŦEN (a glottal stop).

        Usually it only shows that a space is missing, and a whole word then follows it.
        """
        sides = self._inner[mark]
        whole_words = sum(n for (_, right), n in sides.items() if right.lower() in self._counts)
        return sides.total() >= max(5, 0.1 * self._total) and whole_words < 0.25 * sides.total()

    def initial_marks(self) -> str:
        """Return the marks, other than apostrophes, that are letters at the start of a word."""
        return "".join(filter(self._is_initial_letter, sorted(self._initial)))

    def _is_initial_letter(self, mark: str) -> bool:
        uses, finals = self._initial[mark], self._final[mark]
        if not uses or mark in _COMMAS or not characters.can_be_edge_letter(mark):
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
        return uses.total() >= 0.05 * finals.total()  # Fewer are spaces typed on the wrong side.

    def final_marks(self) -> str:
        """Return the marks, other than apostrophes, that are letters at the end of a word."""
        return "".join(filter(self._is_final_letter, sorted(self._final)))

    def _is_final_letter(self, mark: str) -> bool:
        uses = self._final[mark]
        if not uses or not characters.can_be_edge_letter(mark):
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
        num_words = len({use.word for use in uses})
        if mark in _LENGTH_MARKS:
            return num_words >= 2 and _mid_sentence_share(uses) >= 0.5
        return mark == "?" and num_words >= 5 and _mid_sentence_share(uses) >= 0.6

    def _is_also_final_letter(self, mark: str) -> bool:
        """Return whether a mark that is a letter inside words is one at their ends too.

        If it is both a letter and punctuation there, it counts as a letter.
        """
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
        """Return whether a mark is common inside words, apart from those like Finnish EU:n."""
        inside = sum(
            count
            for (left, right), count in self._inner[mark].items()
            if not ((left.isupper() and len(left) > 1 and right.islower()) or left.isdigit())
        )
        inside += self._initial[mark].total() if mark == "?" else 0
        return inside > 0 and inside >= max(0.15 * self._final[mark].total(), 0.002 * self._total)

    def _is_unpaired(self, mark: str, uses: Counter[_MarkUse], opposite: Counter[str]) -> bool:
        """Return whether one of the `_PAIRED` marks mostly has no partner on the other side."""
        partners = sum(opposite[other] for other in ('"“”„' if mark in '"”' else mark))
        return uses.total() >= max(_PAIRED[mark], 5 * partners, 0.01 * self._total)

    def _is_mostly_optional(self, uses: Counter[_MarkUse]) -> bool:
        """Return whether the words with a mark occur as often without it, as with punctuation."""
        marked = Counter[str]()
        for use, count in uses.items():
            marked[use.word] += count
        optional = sum(count for word, count in marked.items() if self._counts[word] >= 2 * count)
        return optional > 0.5 * uses.total()

    def apostrophes(self, initial: str, final: str, is_known: bool) -> tuple[str, str]:
        """Return the apostrophes that are letters at the start of words, and those at the end.

        The former are letters even where they could open a quotation. `initial` and `final` are the
        other marks that are letters there. `is_known` says that the straight apostrophe is known to
        be a letter, as from an alphabet.
        """
        pairs: list[tuple[str, EdgeApostrophe, EdgeApostrophe]] = []
        unpaired: list[tuple[str, EdgeApostrophe]] = []
        for line in self._apostrophe_lines:
            quotations = characters.find_quotations(line, initial, final)
            pairs += [(line, *pair) for pair in quotations]
            paired = {mark for pair in quotations for mark in pair}
            marks = characters.find_edge_apostrophes(line, initial, final)
            unpaired += [(line, mark) for mark in marks if not (mark in paired or mark.is_quote)]
        votes = self._count_votes(pairs, unpaired)
        is_letter = sum(votes.values()) >= 0 if votes else len(unpaired) >= 0.02 * self._total
        is_letter = is_known or (is_letter and bool(pairs or unpaired))
        # A text may keep one shape for quotations, and another for the letter.
        curly = [mark for mark in "‘’" if (votes[mark] >= 0 if mark in votes else is_letter)]
        if is_known and not any(closer.is_quote for _, _, closer in pairs):
            curly = [mark for mark in "‘’" if votes.get(mark, 0) > -2]
        is_straight_a_letter = is_letter or votes.get("'", -1) >= 0
        opening = "".join(["'", *curly]) if is_straight_a_letter or curly else ""
        ends_words = sum(not mark.is_opening for _, mark in unpaired) >= max(0.02 * self._total, 2)
        return opening, APOSTROPHES if opening or ends_words else ""

    def _count_votes(
        self,
        pairs: Sequence[tuple[str, EdgeApostrophe, EdgeApostrophe]],
        unpaired: Sequence[tuple[str, EdgeApostrophe]],
    ) -> dict[str, float]:
        """Score each shape of opening apostrophe: positive for a letter, negative for a quote."""
        alone = {(mark.is_opening, _word_at(line, mark)) for line, mark in unpaired}
        first_letters = {word[:1] for opens, word in alone if opens}
        # In don't and it's a consonant follows. After a glottal stop or an ejective, a vowel does.
        parts = (part for word in self._counts for part in word.strip("'").split("'")[1:])
        inner = [_is_vowel(part[0]) for part in parts if part]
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
            looks_like_letter = is_everywhere or is_glottal or first[:1] in first_letters
            is_letter = evidence > 0 if evidence else looks_like_letter or shape == "’"
            votes[shape] += 1 if is_letter else -1
        return dict(votes)

    def _is_usually_unmarked(self, word: str) -> bool:
        marked = sum(self._counts[form] for form in (f"'{word}", f"{word}'", f"'{word}'"))
        return self._counts[word] >= max(marked, 1)


def _word_at(line: str, mark: EdgeApostrophe) -> str:
    """Return the word that an apostrophe touches, in lower case and with no marks at its edges."""
    if mark.is_opening:
        words = line[mark.end : mark.end + _MAX_WORD_LENGTH].split()[:1]
    else:
        words = line[max(mark.start - _MAX_WORD_LENGTH, 0) : mark.start].split()[-1:]
    word = characters.straighten_quotes("".join(words)).lower()
    return word.strip("'" + "".join(filter(is_mark, word)))


def _mid_sentence_share(uses: Counter[_MarkUse]) -> float:
    return sum(count for use, count in uses.items() if use.is_mid_sentence) / uses.total()


def _ends_in_vowel(word: str) -> bool:
    letters = [letter for letter in word[-4:] if not unicodedata.combining(letter)]
    return bool(letters) and _is_vowel(letters[-1])


@cache
def _is_vowel(letter: str) -> bool:
    return unicodedata.normalize("NFD", letter)[0] in _VOWELS


def _union(marks: str, others: str) -> str:
    return "".join(dict.fromkeys(marks + others))


def _without_tags(texts: Iterable[str], policy: TextPolicy) -> list[str]:
    """Remove the tags from texts, and keep their case and punctuation."""
    keys = {"case": "keep", "punctuation": "keep", "tags": "drop", "replace": {}}
    return list(map(TextPolicy.parse(policy.dump() | keys).apply, texts))


def _with_final_marks(words: WordCounts, lines: Sequence[str], final: str) -> WordCounts:
    """Add to the word counts those forms that end in one of the `final` marks."""
    marks = re.escape(final.replace("-", ""))
    if not marks:
        return words
    return Counter(words) + Counter(re.findall(rf"\w+[{marks}]", "\n".join(lines)))


def _is_mostly_bracketed(texts: Sequence[str], spoken: Sequence[str]) -> bool:
    """Return whether most transcripts are wholly in square brackets, as phonetic ones may be."""
    whole = {text for text, rest in zip(texts, spoken, strict=True) if text[:1] == "[" and not rest}
    num_speech = sum(not normalizer.is_tag_label(tag_content(text)) for text in whole)
    return num_speech > 0.5 * len(set(texts))


def _infer_tag_labels(lines: Sequence[str]) -> list[str]:
    """Find the phrases that recur in round brackets, and whose words never occur outside them."""
    text = normalizer.normalize_brackets("\n".join(lines))
    counts = Counter[str]()
    # A prompt that several people read repeats its brackets too, so distinct lines are counted.
    for line in dict.fromkeys(line for line in text.split("\n") if "(" in line):
        matches = _IN_ROUND_BRACKETS.finditer(line)
        groups = (m[0] for m in matches if not normalizer.touches_word(line, *m.span()))
        counts.update(sorted(set(map(tag_content, groups))))  # The order decides ties below.
    phrases = [
        phrase
        for phrase, count in counts.most_common(_MAX_TAG_LABELS)
        if count >= 3 and any(map(str.isalpha, phrase)) and len(phrase.split()) <= 3
    ]
    outside = _IN_ROUND_BRACKETS.sub(" ", text).lower() if phrases else ""
    spoken = set(re.findall(r"\w+", outside))
    labels = [phrase for phrase in phrases if spoken.isdisjoint(re.findall(r"\w+", phrase))]
    if "xx" in text and "xx" in normalizer.PLACEHOLDER.findall(text):
        labels.append("xx")  # In lower case, it is no Roman numeral.
    return sorted(labels)


def _has_dotless_i(words: WordCounts, lines: Iterable[str] = ()) -> bool:
    """Return whether ı and İ are everyday letters, and not just in a Turkish name or two."""
    letters = Counter[str]()
    first_words = {line.split(None, 1)[0].strip('.,;:!?"') for line in lines if line}
    for word, count in words.items():
        letters["plain"] += count * word.count("i")
        is_name = word.istitle() and word not in first_words
        if not is_name:
            letters["turkic"] += count * len(_TURKIC_I.findall(word))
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


def _capital_prefixes(words: WordCounts, earlier: TextPolicy) -> list[str] | None:
    """List what stands before capitals inside words, or return `None` if those are everyday."""
    prefixes = Counter[str]()
    for word, count in words.items():
        if prefix := characters.capital_prefix(word):
            prefixes[prefix] += count
    is_everyday = len(prefixes) > 2 and prefixes.total() >= 0.01 * sum(words.values())
    if is_everyday or (earlier.case == "keep" and earlier.capital_prefixes is None):
        return None
    return sorted({*prefixes, *(earlier.capital_prefixes or ())})


def _is_case_significant(
    words: WordCounts, lines: Sequence[str], replaced: Mapping[str, str]
) -> bool:
    """Return whether capitals are letters of their own, as in SAMPA and Harvard-Kyoto.

    The sign of that is many words with a capital after a small letter.
    """
    unlike_names = Counter[str]()
    like_names: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for word, count in words.items():
        if word.islower() or word.isupper() or word.istitle():
            continue
        for i, (first, second) in enumerate(itertools.pairwise(word), 1):
            if first.islower() and second.isupper() and second not in replaced and second != "Ӏ":
                rest = word[i:]
                if len(rest) > 2 and (rest.istitle() or rest.isupper()):
                    like_names[second][rest] += count
                else:
                    unlike_names[word] += count
                break
    # Zulu and Irish put prefixes before names: isiZulu, nGaeilge. Such words count only if many of
    # them have the same capital, as when N is typed for ŋ, and sentences do not begin with one.
    capitalised = sum(line.lstrip("'‘’\"")[:1].isupper() for line in lines)
    evidence = [unlike_names]
    if capitalised < 0.5 * len(lines):
        evidence.append(max(like_names.values(), key=len, default=Counter()))
    min_count = 0.05 * sum(words.values())
    return any(len(counts) >= 3 and counts.total() >= min_count for counts in evidence)
