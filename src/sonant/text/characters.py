"""The character-level rules behind text normalisation, in four sections.

1. Splitting text into words, including scripts that are written without spaces.
2. Removing punctuation from a word, while keeping the marks that are part of its spelling. A *mark*
   is a character that is punctuation in some orthographies and a letter in others, such as `:`.
3. Telling single quotation marks from apostrophes, which are typed with the same characters.
4. Finding homoglyphs: different characters that look alike, and so spell one word in two ways.

Throughout, `initial` and `final` list the marks that are letters at the start and end of a word.
Each section begins with its own tables of characters.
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
UNSPACED_CHARACTER = re.compile(f"[{UNSPACED_SCRIPTS}]")
_WORD_OR_CHARACTER = re.compile(rf"[{UNSPACED_SCRIPTS}]|[^\s{UNSPACED_SCRIPTS}]+")


def split_words(text: str) -> list[str]:
    """Split text into words. In a script without spaces, each character counts as a word."""
    return text.split() if text.isascii() else _WORD_OR_CHARACTER.findall(text)


def join_words(words: list[str]) -> str:
    """Join words with spaces, except between characters of a script that has none."""
    letters = f"[{UNSPACED_SCRIPTS}\u3000-\u303f\uff00-\uff65]"
    return re.sub(f"(?<={letters}) (?={letters})", "", " ".join(words))


JOINERS = "\u200c\u200d"
"""The zero-width joiners, which are invisible but part of Persian and Indic spelling."""

_SPOKEN_SIGNS = "%‰&@#"
_SPELLING_MARKS = "'׳״"  # Hebrew's geresh and gershayim, like the apostrophe, are parts of words.
# The tsheg, which ends a Tibetan syllable, Armenian's apostrophe, and four words of Burmese.
_MORE_SPELLING_MARKS = "་༌՚၌၍၎၏"
_PUNCTUATION_SYMBOLS = "=|‖<>"  # Unicode calls these symbols, but transcribers punctuate with them.
_INTONATION = "՛՜՞"  # Armenian writes its question and exclamation marks inside a word.
# Non-ASCII marks that may stand inside a word: raised dots, primes, the tie, a click, other
# scripts' hyphens, and ”, which is a letter of Nenets and stands in for gershayim.
_IN_WORD_MARKS = "·‧′″‿‖־֊᐀᠆”"
_LOW_QUOTES = "‚„⹂"  # Unicode classes them with brackets.
_TYPED_DASH_OR_ELLIPSIS = re.compile(r'--+|\.\.+|[.!?:]"|"[.!?:]')


@cache
def is_punctuation(character: str) -> bool:
    """Return whether Unicode calls it punctuation, and it is neither spoken nor spelling."""
    is_exception = character in _SPOKEN_SIGNS + _SPELLING_MARKS
    return unicodedata.category(character)[0] == "P" and not is_exception


@cache
def is_mark(character: str) -> bool:
    """Return whether it is punctuation in some orthographies. In others it may be a letter."""
    return character in _PUNCTUATION_SYMBOLS or (
        is_punctuation(character) and character not in _MORE_SPELLING_MARKS
    )


@cache
def always_splits_words(mark: str) -> bool:
    """Return whether a mark separates words even with no space, as dashes and ellipses do."""
    return not mark.isascii() and mark not in _IN_WORD_MARKS and not is_ignored_mark(mark)


@cache
def is_ignored_mark(mark: str) -> bool:
    """Return whether a mark is removed from a word without leaving a gap, as brackets are."""
    is_bracket = unicodedata.category(mark) in ("Ps", "Pe") and mark not in _LOW_QUOTES
    return is_bracket or mark in "<>" + _INTONATION


def can_be_edge_letter(mark: str) -> bool:
    """Return whether some orthography could have the mark as a word's first or last letter."""
    return not (mark == "." or always_splits_words(mark) or is_ignored_mark(mark))


def capital_prefix(word: str) -> str:
    """Return what precedes the last capital inside a word, as Mc does in McDonald, or else "".

    A capital after a hyphen, an apostrophe or a letter that has no case begins a word of its own.
    """
    for i in range(len(word) - 1, 0, -1):
        if word[i].isupper():
            before = word[i - 1]
            continues = before in ".,;:?!" or unicodedata.combining(before)
            if (continues or before.lower() != before.upper()) and any(map(str.isalpha, word[:i])):
                return word[:i]
    return ""


def split_at_punctuation(word: str) -> str:
    """Replace punctuation by spaces, except in 3.5 and Catalan's l·l. This is version 1's rule."""

    def is_joined(i: int) -> bool:
        trigram = word[i - 1 : i + 2] if 0 < i < len(word) - 1 else "   "
        return (trigram[0].isdigit() and trigram[2].isdigit()) or trigram.lower() == "l·l"

    return "".join(
        " " if is_punctuation(character) and not is_joined(i) else character
        for i, character in enumerate(word)
    )


def split_mark_runs(word: str) -> list[str]:
    """Split a word into alternating runs of marks and of letters.

    The first and last runs are always marks, and may be empty: `a-b!` gives "", a, -, b, !.
    """
    runs = ["".join(run) for _, run in itertools.groupby(word, is_mark)]
    leading = [] if is_mark(word[0]) else [""]
    trailing = [] if is_mark(word[-1]) else [""]
    return leading + runs + trailing


def drop_ignored_marks(word: str) -> str:
    """Remove brackets from a word, except in a script without spaces, where they separate words."""
    if UNSPACED_CHARACTER.search(word):
        return word
    return "".join(character for character in word if not is_ignored_mark(character))


@dataclass(frozen=True)
class WordMarks:
    """The marks that belong to a word's spelling.

    At its start and end, those in `initial` and `final` do. Between its letters all marks do,
    except the `separators`.
    """

    initial: str
    final: str
    separators: str

    def drop_punctuation(self, word: str) -> str:
        """Remove the other marks. The result may contain spaces, and may be blank."""
        word = drop_ignored_marks(word)
        if not word:
            return ""
        runs = split_mark_runs(word)
        if not all(letters.strip(JOINERS) for letters in runs[1::2]):  # A joiner with no letter.
            kept = (run for run in runs if run.strip(JOINERS))
            return self.drop_punctuation("".join(kept))
        letters = ["", *runs[1::2], ""]
        return "".join(
            self._kept_marks(marks, before[-1:], after[:1]) + after
            for marks, before, after in zip(runs[::2], letters, letters[1:], strict=False)
        )

    def _kept_marks(self, marks: str, before: str, after: str) -> str:
        """Return what remains of a run of marks between two letters, either of which may be ""."""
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
        """Return whether `marks`, between the characters `before` and `after`, separate words."""
        if len(marks) == 1 and before.isdigit() and after.isdigit():
            return False
        return bool(
            any(mark in self.separators or always_splits_words(mark) for mark in marks)
            or _TYPED_DASH_OR_ELLIPSIS.search(marks)
            or UNSPACED_CHARACTER.search(before + after)
        )


APOSTROPHES = "'‘’"
LETTER_PLACEHOLDER = "\ud800"
"""A stand-in for a declared letter or a tag. It is a lone surrogate, so no real text has it."""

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
    """Whether punctuation separates it from the word, as in `no,'`, so it cannot be a letter."""


Quotation = tuple[EdgeApostrophe, EdgeApostrophe]
"""The opening and the closing mark of a quotation."""


def find_edge_apostrophes(text: str, initial: str, final: str) -> Iterator[EdgeApostrophe]:
    """Yield the apostrophes that are not inside a word, and so might be quotation marks."""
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


def find_quotations(text: str, initial: str, final: str) -> list[Quotation]:
    """Pair up the apostrophes that open and close quotations.

    An apostrophe that is listed in `initial` is a letter, and opens a quotation only if an
    unmistakable quotation mark closes it. An apostrophe with no partner is never a quotation mark.
    """
    pairs: list[Quotation] = []
    unpaired: list[EdgeApostrophe] = []
    for mark in find_edge_apostrophes(text, initial, final):
        if text[mark.start - 1 : mark.end + 1] == f" {text[mark.start : mark.end]} ":
            continue  # It has strayed from its word, and may have been a letter.
        if mark.is_opening or not mark.is_quote:
            unpaired.append(mark)
            continue
        if openers := [other for other in unpaired if other.is_opening]:
            opener = max(
                openers,
                key=lambda other: (_opener_rank(text, other, initial), _starts_clause(text, other)),
            )
            earlier = unpaired[: unpaired.index(opener)]
            pairs += [(opener, mark), *_uncertain_pairs(text, earlier, initial, final)]
        unpaired = []
    return pairs + list(_uncertain_pairs(text, unpaired, initial, final))


def _uncertain_pairs(
    text: str, marks: list[EdgeApostrophe], initial: str, final: str
) -> Iterator[Quotation]:
    """Match each run of opening apostrophes with the run of closing ones that follows it."""
    openers: list[EdgeApostrophe] = []
    closers: list[EdgeApostrophe] = []
    sentinel = EdgeApostrophe(0, 0, is_opening=True, is_quote=True)  # It ends the last run.
    for mark in [*marks, sentinel]:
        if not mark.is_opening:
            if openers:
                closers.append(mark)
        elif mark.is_quote or text[mark.start] not in initial:
            if closers:
                opener = max(reversed(openers), key=lambda item: _opener_rank(text, item, initial))
                if text[opener.start] == "‘":
                    closers = [other for other in closers if text[other.start] == "’"] or closers
                # Where words end in apostrophes, there is no telling which of several closes it.
                # An empty closer then removes the opening mark alone.
                if len(closers) == 1 or text[closers[0].start] not in final:
                    yield opener, closers[0]
                else:
                    yield opener, EdgeApostrophe(opener.end, opener.end, False, False)
                openers, closers = [], []
            openers.append(mark)


def _opener_rank(text: str, opener: EdgeApostrophe, initial: str) -> tuple[bool, ...]:
    """Return a sort key that is greatest for the mark likeliest to have opened a quotation."""
    is_opening_quote = text[opener.start] == "‘" and "‘" not in initial
    return opener.is_quote, is_opening_quote, opener.end - opener.start > 1


def _starts_clause(text: str, opener: EdgeApostrophe) -> bool:
    """Return whether a mark begins the text or follows punctuation, as reported speech does."""
    before = text[max(opener.start - 3, 0) : opener.start].strip()
    return not before or before[-1] in _PUNCTUATION


def drop_quotation_marks(text: str, initial: str, final: str) -> str:
    """Replace single quotation marks by spaces, and straighten the apostrophes that remain."""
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
    """Replace curly apostrophes by straight ones."""
    return text.replace("’", "'").replace("‘", "'")


_LETTER_APOSTROPHES = ("'", "ʼ", "ʻ", "ꞌ")
_APOSTROPHE_HOMOGLYPHS = (*_LETTER_APOSTROPHES, "ʹ", "´", "`", "′")
# Malayalam's chillus, as single characters and as they were typed before Unicode 5.1. The standard
# counts each pair as one letter (section 12.9), but no normalisation form joins them.
_CHILLUS = [(chillu, f"{base}\u0d4d\u200d") for chillu, base in zip("ൺൻർൽൾ", "ണനരലള", strict=True)]
_HOMOGLYPH_GROUPS = (
    _APOSTROPHE_HOMOGLYPHS,
    *map(tuple, [":ː꞉", "!ǃ", "|ǀ", "‖ǁ", "əǝ", "gɡ", "şș", "ţț", "ʔɂ", "يی", "كک"]),
    *_CHILLUS,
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
"""Maps a letter and another script to the letter of the same shape in that script."""
_AMBIGUOUS = {letter for letter, _ in _SCRIPT_HOMOGLYPHS}
_LETTER_RUN = re.compile(r"[^\W\d_]+")
_PALOCHKA = "Ӏ"  # A letter of the Caucasus, which most keyboards lack. It is typed as I.
_INNER_CAPITAL_I = re.compile("[а-я]І")  # Ukrainian's, which is typed for the palochka too.
_MIN_VARIANT_SHARE = 0.2  # If this share of words is spelt both ways, the variants are one letter.

WordCounts = Mapping[str, int]
"""How often each word occurs."""


@dataclass(frozen=True)
class Homoglyph:
    """A character that may have been typed for a commoner one."""

    typed: str
    intended: str
    example: str
    count: int
    """How many words of the text have the `typed` character."""
    is_certain: bool
    """Whether the text shows that the two are one letter."""


def find_homoglyphs(words: WordCounts, alphabet: Collection[str] = ()) -> list[Homoglyph]:
    """Find the characters that may have been typed for look-alikes.

    An alphabet settles the question: two characters that it lists are two letters, and a character
    that it lacks stands for the look-alike that it has.
    """
    characters, declared = set("".join(words)), "".join(alphabet).lower()
    pairs = [
        *_same_script_homoglyphs(words, characters, declared),
        *_cross_script_homoglyphs(words, characters),
    ]
    return [pair for pair in pairs if pair.typed.lower() not in declared]


def homoglyph_replacements(words: WordCounts, alphabet: Collection[str] = ()) -> dict[str, str]:
    """Map each certain homoglyph to the character that it stands for.

    If one kind of apostrophe is in use, it also replaces the kinds that this text does not have,
    since a lexicon or a language model's text may. So does the one form of a chillu that is in use.
    """
    pairs = [pair for pair in find_homoglyphs(words, alphabet) if pair.is_certain]
    table = {pair.typed: pair.intended for pair in pairs}
    characters = set("".join([*words, *alphabet]).lower()) - table.keys()
    used = [mark for mark in _APOSTROPHE_HOMOGLYPHS if mark in characters]
    if len(used) == 1 and used[0] in _LETTER_APOSTROPHES:
        table |= {mark: used[0] for mark in _LETTER_APOSTROPHES if mark != used[0]}
    text = " ".join([*words, *alphabet])
    for forms in _CHILLUS:
        for present, absent in (forms, forms[::-1]):
            if present in text and absent not in text:
                table[absent] = present
    return table


def keep_chillus(table: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Return a table of replacements that encodes each chillu as an earlier table does."""
    kept = {old: new for old, new in earlier.items() if {old, new} in map(set, _CHILLUS)}
    return {old: new for old, new in table.items() if kept.get(new) != old} | kept


def _same_script_homoglyphs(
    words: WordCounts, characters: set[str], declared: str
) -> Iterator[Homoglyph]:
    """Find the rarer variants within each of the `_HOMOGLYPH_GROUPS`."""
    characters = characters | set("".join(characters).lower())
    for group in _HOMOGLYPH_GROUPS:
        present = [variant for variant in group if characters.issuperset(variant)]
        listed = [variant for variant in group if variant in declared]
        if len({*present, *listed}) < 2:
            continue
        words_with: dict[str, Counter[str]] = {variant: Counter() for variant in group}
        for word, count in words.items():
            for variant in present:
                if variant in word.lower():
                    words_with[variant][word.lower()] += count
        intended = max(listed or present, key=lambda variant: words_with[variant].total())
        for typed in present:
            typed_words = words_with[typed]
            if typed == intended or not typed_words or not (listed or words_with[intended]):
                continue
            respelt = (word.replace(typed, intended) for word in typed_words)
            both_ways = sum(word in words_with[intended] for word in respelt)
            is_variant = both_ways >= _MIN_VARIANT_SHARE * len(typed_words)
            # Only apostrophes are judged by the text: Pashto's two kinds of yeh tell words apart.
            is_one_letter = group in _CHILLUS or (group is _APOSTROPHE_HOMOGLYPHS and is_variant)
            is_certain = len(listed) == 1 or is_one_letter
            example = typed_words.most_common(1)[0][0]
            yield Homoglyph(typed, intended, example, typed_words.total(), is_certain)


def _cross_script_homoglyphs(words: WordCounts, characters: set[str]) -> Iterator[Homoglyph]:
    """Find letters in words of another script, such as a Latin o in a Cyrillic word.

    Such a letter is certainly a homoglyph if no word in its own script has it.
    """
    if not any(_script(character) in _LATIN_HOMOGLYPHS for character in characters):
        return
    strays: dict[tuple[str, str], Counter[str]] = {}
    native: set[str] = set()
    for word, count in words.items():
        for letters in _LETTER_RUN.findall(word):
            script = _script_of_word(letters)
            for letter in set(letters):
                if twin := _SCRIPT_HOMOGLYPHS.get((letter, script)):
                    strays.setdefault((letter, twin), Counter())[word] += count
                elif script:
                    native.add(letter)
    if "і" not in characters and any(_INNER_CAPITAL_I.search(word) for word in words):
        strays["І", _PALOCHKA] = Counter({word: n for word, n in words.items() if "І" in word})
        native.discard("І")
    for (typed, intended), typed_words in sorted(strays.items()):
        if intended == "І" and "і" not in characters:
            intended = _PALOCHKA
        # A small letter that is borrowed throughout harms nothing. A capital would be lowered to
        # a letter of another shape.
        is_certain = typed not in native and (intended in characters or typed.isupper())
        example = typed_words.most_common(1)[0][0]
        yield Homoglyph(typed, intended, example, typed_words.total(), is_certain)


def _script_of_word(letters: str) -> str:
    """Return a word's script, judged by its unambiguous letters, or "" if those disagree."""
    scripts = {_script(letter) for letter in letters if letter not in _AMBIGUOUS} - {"MODIFIER"}
    if scripts:
        return scripts.pop() if len(scripts) == 1 else ""
    return Counter(map(_script, letters)).most_common(1)[0][0]


@cache
def _script(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]


def format_code_points(characters: str) -> str:
    """Show characters with their code points, as in `ʼ (U+02BC modifier letter apostrophe)`."""
    codes = " ".join(f"U+{ord(character):04X}" for character in characters)
    name = unicodedata.name(characters, "").lower() if len(characters) == 1 else ""
    return f"{characters} ({f'{codes} {name}'.strip()})"
