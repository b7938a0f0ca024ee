"""Lining a hypothesis up with its reference.

A transcript's words as they are written, each with the ways in which a model would say it.

Taking the punctuation out of a word, and leaving the marks that are part of its spelling.

Telling single quotation marks from apostrophes, which are written with the same characters.

Different characters that look the same, and so spell one word in two ways.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

# Scripts that are written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED_SCRIPTS = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
_WORD_OR_CHARACTER = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^\s{UNSPACED_SCRIPTS}]+")


def split_words(text: str) -> list[str]:
    """Words, except that each character of a script without spaces stands alone."""
    return text.split() if text.isascii() else _WORD_OR_CHARACTER.findall(text)


def join_words(words: list[str]) -> str:
    """With spaces between them, except inside a script that has none."""
    letters = f"[{UNSPACED_SCRIPTS}\u3000-\u303f\uff00-\uff65]"
    return re.sub(f"(?<={letters}) (?={letters})", "", " ".join(words))


JOINERS = "\u200c\u200d"
"""Invisible, but part of the spelling in Persian and Indic scripts."""

_SPOKEN_SIGNS = "%‰&@#"
_SPELLING_MARKS = "'׳״"  # Hebrew's geresh and gershayim, like the apostrophe, are parts of words.
# The tsheg, which ends a Tibetan syllable, Armenian's apostrophe, and four words of Burmese.
_MORE_SPELLING_MARKS = "་༌՚၌၍၎၏"
_PUNCTUATION_SYMBOLS = "=|‖<>"  # Unicode calls these symbols, but transcribers punctuate with them.
_INTONATION = "՛՜՞"  # Armenian writes its question and exclamation marks inside a word.
# Outside ASCII: raised dots, primes, the tie, a click, other scripts' hyphens, and the ” that is a
# letter of Nenets and stands in for gershayim.
_IN_WORD_MARKS = "·‧′″‿‖־֊᐀᠆”"
_LOW_QUOTES = "‚„⹂"  # Unicode classes them with brackets.
_TYPED_DASH_OR_ELLIPSIS = re.compile(r'--+|\.\.+|[.!?:]"|"[.!?:]')
_UNSPACED = re.compile(f"[{UNSPACED_SCRIPTS}]")


@cache
def is_punctuation(character: str) -> bool:
    return (
        unicodedata.category(character)[0] == "P"
        and character not in _SPOKEN_SIGNS + _SPELLING_MARKS
    )


@cache
def is_mark(character: str) -> bool:
    """Whether it is punctuation in some orthographies, though it may be a letter in others."""
    return character in _PUNCTUATION_SYMBOLS or (
        is_punctuation(character) and character not in _MORE_SPELLING_MARKS
    )


@cache
def always_splits_words(mark: str) -> bool:
    """Dashes, ellipses, quotation marks and other scripts' stops are often typed without spaces."""
    return not mark.isascii() and mark not in _IN_WORD_MARKS and not is_ignored_mark(mark)


@cache
def is_ignored_mark(mark: str) -> bool:
    """Whether it is taken out of a word with no gap left, as brackets are."""
    is_bracket = unicodedata.category(mark) in ("Ps", "Pe") and mark not in _LOW_QUOTES
    return is_bracket or mark in "<>" + _INTONATION


def can_be_edge_letter(mark: str) -> bool:
    """Whether some orthography could have it as the first or the last letter of a word."""
    return not (mark == "." or always_splits_words(mark) or is_ignored_mark(mark))


def split_at_punctuation(word: str) -> str:
    """All punctuation becomes a space, but for that in 3.5 and in Catalan's l·l."""

    def is_joined(at: int) -> bool:
        three = word[at - 1 : at + 2] if 0 < at < len(word) - 1 else "   "
        return (three[0].isdigit() and three[2].isdigit()) or three.lower() == "l·l"

    return "".join(
        " " if is_punctuation(character) and not is_joined(at) else character
        for at, character in enumerate(word)
    )


def split_mark_runs(word: str) -> list[str]:
    """Its marks and its letters by turns. The first and the last are marks, and may be empty."""
    runs = ["".join(run) for _, run in itertools.groupby(word, is_mark)]
    return [""] * (not is_mark(word[0])) + runs + [""] * (not is_mark(word[-1]))


def drop_ignored_marks(word: str) -> str:
    """In a script without spaces, a bracket is all that parts two words, and so is left."""
    if _UNSPACED.search(word):
        return word
    return "".join(character for character in word if not is_ignored_mark(character))


@dataclass(frozen=True)
class WordMarks:
    """Which marks belong to a word. Between its letters all do, except the separators."""

    initial: str
    final: str
    separators: str

    def drop_punctuation(self, word: str) -> str:
        """The result may have spaces, and is blank if there was only punctuation."""
        if not (word := drop_ignored_marks(word)):
            return ""
        runs = split_mark_runs(word)
        if not all(letters.strip(JOINERS) for letters in runs[1::2]):  # One strayed past a stop.
            kept = (run for run in runs if run.strip(JOINERS))
            return self.drop_punctuation("".join(kept))
        letters = ["", *runs[1::2], ""]
        return "".join(
            self._kept_marks(marks, before[-1:], after[:1]) + after
            for marks, before, after in zip(runs[::2], letters, letters[1:], strict=False)
        )

    def _kept_marks(self, marks: str, before: str, after: str) -> str:
        if before and after and not self.splits_words(before, marks, after):
            return marks
        if before and after and not marks.strip(self.separators):
            return " "
        marks = _TYPED_DASH_OR_ELLIPSIS.sub(self._without_dashes, marks)
        rest = marks.lstrip(self.final) if before else marks
        ending = marks[: len(marks) - len(rest)]
        return f"{ending} {rest[len(rest.rstrip(self.initial)) :] if after else ''}"

    @staticmethod
    def _without_dashes(match: re.Match[str]) -> str:
        return match[0] if '"' in match[0] else "—"

    def splits_words(self, before: str, marks: str, after: str) -> bool:
        """Whether these marks, between these two characters, lie between two words."""
        if len(marks) == 1 and before.isdigit() and after.isdigit():
            return False
        return bool(
            any(mark in self.separators or always_splits_words(mark) for mark in marks)
            or _TYPED_DASH_OR_ELLIPSIS.search(marks)
            or _UNSPACED.search(before + after)
        )


APOSTROPHES = "'‘’"
LETTER_PLACEHOLDER = "\ud800"
"""Stands in for a declared letter or a tag. No text holds it, as it is a lone surrogate."""

_APOSTROPHE_RUN = re.compile(f"[{APOSTROPHES}‚]+")
_AT_WORD_EDGE = re.compile(rf"[{APOSTROPHES}‚](?:(?!\w)|(?<!\w.))")
_AT_WORD_START = re.compile(r"(?:^|[\s\"“„«(\[{—–,;…¿¡]|--)$")
_AT_WORD_END = re.compile(rf"[^\w\s{LETTER_PLACEHOLDER}]{{0,8}}(?:\s|$)|[—–,;…]|--")
_PUNCTUATION = '.,;:!?…"“”„«»—–¿¡'


class EdgeApostrophe(NamedTuple):
    """One or more apostrophes at the edge of a word."""

    start: int
    end: int
    is_opening: bool
    """Whether it stands before the word, where it could open a quotation."""
    is_quote: bool
    """Whether punctuation parts it from the word, as in `no,'`, so that it cannot be a letter."""


def find_edge_apostrophes(text: str, initial: str, final: str) -> Iterator[EdgeApostrophe]:
    """`initial` and `final` are the other marks that are letters at the edges of words."""
    for match in _APOSTROPHE_RUN.finditer(text):
        start, end = match.span()
        before, after = text[max(start - 2, 0) : start], text[end : end + 1]
        can_open, can_close = _AT_WORD_START.search(before), _AT_WORD_END.match(text, end)
        if can_open and can_close:
            yield EdgeApostrophe(start, end, is_opening=not before[-1:].strip(), is_quote=True)
        elif can_open:
            is_quote = "‚" in match[0] or (after in _PUNCTUATION and after not in initial)
            yield EdgeApostrophe(start, end, is_opening=True, is_quote=is_quote)
        elif can_close:
            is_quote = before[-1] in _PUNCTUATION and before[-1] not in final
            yield EdgeApostrophe(start, end, is_opening=False, is_quote=is_quote)


def find_quotations(
    text: str, initial: str, final: str
) -> list[tuple[EdgeApostrophe, EdgeApostrophe]]:
    """The pairs of marks that open and close quotations.

    An apostrophe that is listed in `initial` is a letter, and opens only a quotation that
    something else plainly closes. An apostrophe with no partner is never a quotation mark.
    """
    pairs: list[tuple[EdgeApostrophe, EdgeApostrophe]] = []
    unpaired: list[EdgeApostrophe] = []
    for mark in find_edge_apostrophes(text, initial, final):
        if text[mark.start - 1 : mark.end + 1] == f" {text[mark.start : mark.end]} ":
            continue  # It has strayed from its word, and may have been a letter.
        is_closing_quote = mark.is_quote and not mark.is_opening
        if is_closing_quote and (openers := [other for other in unpaired if other.is_opening]):
            opener = max(
                openers,
                key=lambda other: (_opener_rank(text, other, initial), _starts_clause(text, other)),
            )
            at = unpaired.index(opener)
            pairs += [(opener, mark), *_uncertain_pairs(text, unpaired[:at], initial, final)]
            unpaired = []
        elif is_closing_quote:
            unpaired = []
        else:
            unpaired.append(mark)
    return pairs + list(_uncertain_pairs(text, unpaired, initial, final))


def _uncertain_pairs(
    text: str, marks: list[EdgeApostrophe], initial: str, final: str
) -> Iterator[tuple[EdgeApostrophe, EdgeApostrophe]]:
    """Each run of opening marks is matched with the run of closing marks that follows it."""
    openers: list[EdgeApostrophe] = []
    closers: list[EdgeApostrophe] = []
    for mark in [*marks, EdgeApostrophe(0, 0, is_opening=True, is_quote=True)]:
        if not mark.is_opening:
            closers += [mark] * bool(openers)
        elif mark.is_quote or text[mark.start] not in initial:
            if closers:
                opener = max(
                    reversed(openers), key=lambda other: _opener_rank(text, other, initial)
                )
                if text[opener.start] == "‘":
                    closers = [other for other in closers if text[other.start] == "’"] or closers
                # Where words end in apostrophes, there is no telling which of several closes it.
                if len(closers) == 1 or text[closers[0].start] not in final:
                    yield opener, closers[0]
                else:
                    yield (
                        opener,
                        EdgeApostrophe(opener.end, opener.end, is_opening=False, is_quote=False),
                    )
                openers, closers = [], []
            openers.append(mark)


def _opener_rank(text: str, opener: EdgeApostrophe, initial: str) -> tuple[bool, ...]:
    """Of the marks that could have opened one quotation, the likeliest sorts last."""
    is_opening_quote = text[opener.start] == "‘" and "‘" not in initial
    return opener.is_quote, is_opening_quote, opener.end - opener.start > 1


def _starts_clause(text: str, opener: EdgeApostrophe) -> bool:
    """Whether it begins the text or follows punctuation, as reported speech does."""
    before = text[max(opener.start - 3, 0) : opener.start].strip()
    return not before or before[-1] in _PUNCTUATION


def drop_quotation_marks(text: str, initial: str, final: str) -> str:
    """The apostrophes that remain are all straight."""
    if not _AT_WORD_EDGE.search(text):
        return straighten_quotes(text)
    characters = list(text)
    for opener, closer in find_quotations(text, initial, final):
        # Of two apostrophes together, the inner one is a letter, unless both ends have two.
        closing = closer.end - closer.start
        count = max(min(opener.end - opener.start, closing), 1)
        characters[opener.start : opener.start + count] = " " * count
        characters[closer.end - min(count, closing) : closer.end] = " " * min(count, closing)
    for mark in find_edge_apostrophes(text, initial, final):
        if mark.is_quote:
            characters[mark.start : mark.end] = " " * (mark.end - mark.start)
    return straighten_quotes("".join(characters))


def straighten_quotes(text: str) -> str:
    return text.replace("’", "'").replace("‘", "'")


_LETTER_APOSTROPHES = ("'", "ʼ", "ʻ", "ꞌ")
_APOSTROPHE_HOMOGLYPHS = (*_LETTER_APOSTROPHES, "ʹ", "´", "`", "′")
_HOMOGLYPH_GROUPS = (
    _APOSTROPHE_HOMOGLYPHS,
    *map(tuple, [":ː꞉", "!ǃ", "|ǀ", "‖ǁ", "əǝ", "gɡ", "şș", "ţț", "ʔɂ", "يی", "كک"]),
    # Malayalam's chillus, as single characters and as they were typed before Unicode 5.1.
    *((chillu, f"{base}\u0d4d\u200d") for chillu, base in zip("ൺൻർൽൾ", "ണനരലള", strict=True)),
)
_LATIN_HOMOGLYPHS = {
    "CYRILLIC": (
        "aceijopsxyhæăĕçëïöÿəABCEIJKMHOPSTXYÆĂĔÇËÏÖŸƏ",
        "асеіјорѕхуһӕӑӗҫёїӧӱәАВСЕІЈКМНОРЅТХУӔӐӖҪЁЇӦӰӘ",
    ),
    "GREEK": ("oɛɣɩABEHIKMNOPTXYZ", "οεγιΑΒΕΗΙΚΜΝΟΡΤΧΥΖ"),
}
_SCRIPT_HOMOGLYPHS = {
    key: twin
    for script, (latin, others) in _LATIN_HOMOGLYPHS.items()
    for letter, other in zip(latin, others, strict=True)
    for key, twin in (((letter, script), other), ((other, "LATIN"), letter))
}
"""A letter's double in another script, by the letter and that script."""
_AMBIGUOUS = {letter for letter, _ in _SCRIPT_HOMOGLYPHS}
_LETTER_RUN = re.compile(r"[^\W\d_]+")
_PALOCHKA = "Ӏ"  # A letter of the Caucasus, which most keyboards lack. It is typed as I.
_INNER_CAPITAL_I = re.compile("[а-я]І")  # Ukrainian's, which is typed for the palochka too.
_MIN_VARIANT_SHARE = 0.2

WordCounts = Mapping[str, int]
"""How often each word occurs."""


@dataclass(frozen=True)
class Homoglyph:
    """A character that may have been typed for a commoner one."""

    typed: str
    intended: str
    example: str
    count: int
    """Of the words that have it."""
    is_certain: bool
    """Whether the text shows that the two are one letter."""


def find_homoglyphs(words: WordCounts, alphabet: Collection[str] = ()) -> list[Homoglyph]:
    """An alphabet settles it: two characters that it lists are two letters, and one that it
    lacks stands for the one that it has."""
    characters, declared = set("".join(words)), "".join(alphabet).lower()
    found = [
        *_same_script_homoglyphs(words, characters, declared),
        *_cross_script_homoglyphs(words, characters),
    ]
    return [pair for pair in found if pair.typed.lower() not in declared]


def homoglyph_replacements(words: WordCounts, alphabet: Collection[str] = ()) -> dict[str, str]:
    """The look-alikes that are certain. If one apostrophe is in use, it also replaces the kinds
    that only other text may have, such as a lexicon or a language model's."""
    found = [pair for pair in find_homoglyphs(words, alphabet) if pair.is_certain]
    table = {pair.typed: pair.intended for pair in found}
    characters = set("".join([*words, *alphabet]).lower()) - table.keys()
    used = [mark for mark in _APOSTROPHE_HOMOGLYPHS if mark in characters]
    if len(used) == 1 and used[0] in _LETTER_APOSTROPHES:
        table |= {mark: used[0] for mark in _LETTER_APOSTROPHES if mark != used[0]}
    return table


def _same_script_homoglyphs(
    words: WordCounts, characters: set[str], declared: str
) -> Iterator[Homoglyph]:
    characters = characters | set("".join(characters).lower())
    for group in _HOMOGLYPH_GROUPS:
        present = [variant for variant in group if characters.issuperset(variant)]
        listed = [variant for variant in group if variant in declared]
        if len({*present, *listed}) < 2:
            continue
        having: dict[str, Counter[str]] = {variant: Counter() for variant in group}
        for word, count in words.items():
            for variant in present:
                if variant in word.lower():
                    having[variant][word.lower()] += count
        meant = max(listed or present, key=lambda variant: having[variant].total())
        for typed in present:
            if typed == meant or not (own := having[typed]) or not (listed or having[meant]):
                continue
            both_ways = sum(word.replace(typed, meant) in having[meant] for word in own)
            # Only apostrophes are judged by the text: Pashto's two kinds of yeh tell words apart.
            is_shown = group is _APOSTROPHE_HOMOGLYPHS and both_ways >= _MIN_VARIANT_SHARE * len(
                own
            )
            is_certain = len(listed) == 1 or is_shown
            yield Homoglyph(typed, meant, own.most_common(1)[0][0], own.total(), is_certain)


def _cross_script_homoglyphs(words: WordCounts, characters: set[str]) -> Iterator[Homoglyph]:
    """Such as a Latin o in a Cyrillic word. It is certain if no word in its own script has it."""
    if not any(_script(character) in _LATIN_HOMOGLYPHS for character in characters):
        return
    strays: dict[tuple[str, str], Counter[str]] = {}
    at_home: set[str] = set()
    for word, count in words.items():
        for letters in _LETTER_RUN.findall(word):
            script = _script_of_word(letters)
            for letter in set(letters):
                if twin := _SCRIPT_HOMOGLYPHS.get((letter, script)):
                    strays.setdefault((letter, twin), Counter())[word] += count
                elif script:
                    at_home.add(letter)
    if "і" not in characters and any(_INNER_CAPITAL_I.search(word) for word in words):
        strays["І", _PALOCHKA] = Counter({word: n for word, n in words.items() if "І" in word})
        at_home.discard("І")
    for (typed, meant), own in sorted(strays.items()):
        if meant == "І" and "і" not in characters:
            meant = _PALOCHKA
        # A small letter that is borrowed throughout harms nothing. A capital would be lowered to
        # a letter of another shape.
        is_certain = typed not in at_home and (meant in characters or typed.isupper())
        yield Homoglyph(typed, meant, own.most_common(1)[0][0], own.total(), is_certain)


def _script_of_word(letters: str) -> str:
    """By the letters that could be of no other script. It is empty if they disagree."""
    scripts = {_script(letter) for letter in letters if letter not in _AMBIGUOUS} - {"MODIFIER"}
    if scripts:
        return scripts.pop() if len(scripts) == 1 else ""
    return Counter(map(_script, letters)).most_common(1)[0][0]


@cache
def _script(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]


def format_code_points(characters: str) -> str:
    """As in `ʼ (U+02BC modifier letter apostrophe)`."""
    codes = " ".join(f"U+{ord(character):04X}" for character in characters)
    name = unicodedata.name(characters, "").lower() if len(characters) == 1 else ""
    return f"{characters} ({f'{codes} {name}'.strip()})"
