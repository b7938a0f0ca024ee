"""Text normalisation, which is the same for training and scoring, and is stored in the model.

`TextPolicy` holds the settings, which `orthography.infer_policy` infers from the transcripts, and
`TextNormalizer` applies them. The functions after those find *tags*: transcribers' marks that are
not speech, such as `[noise]`, `((laughs))` and `xxx`.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from sonant.text import characters
from sonant.text.characters import LETTER_PLACEHOLDER, UNSPACED_CHARACTER, straighten_quotes
from sonant.utils.errors import SonantError
from sonant.utils.settings import Settings
from sonant.utils.text_files import read_lines

TAG = re.compile(r"<[^\s<>\[\]]{1,40}>|\[[^\[\]<>]{1,40}\]")
"""The form that a tag has in normalised text, such as `[door_slams]` or `<unk>`."""

BRACKETED = re.compile(
    r"\(\([^()]{0,300}\)\)|\([^()]{1,300}\)|\[[^\[\]]{1,300}\]|<[^<>]{1,300}>|\{[^{}]{1,300}\}"
    r"|\*[^\s*][^*]{0,40}\*"
)
"""Matches anything in brackets or between asterisks, which may be a tag or may be speech."""
PLACEHOLDER = re.compile(
    r"(?<![^\s(\[<\"“«¿¡])(?:[xX]{2,}|[yY]{3,}|\*{3,}|#{3,}|@{2,}|\?{3,}(?=\s+\w))"
    r"(?=[.,;:!?…\"”»)\]>]{0,8}(?:\s|$))"
)
"""Matches what stands for unintelligible speech, such as `xxx`, or for laughter, as `@@` does."""

# These three lists are part of version 2 of the text policy. Changing one needs a new version.
_UNTRANSCRIBED = frozenset(
    """
    unk unknown inaudible unintelligible unclear indistinct indiscernible incomprehensible
    untranscribed crosstalk foreign mumbles mumbling spn inaudível ininteligible ininteligível
    incomprensible incompréhensible incomprensibile unverständlich unv onverstaanbaar
    неразборчиво нрзб anlaşılmıyor
    """.split()
)
_EVENTS = frozenset(
    """
    laugh chuckle cough sneeze sigh breath breathing throat lipsmack noise noises music applause
    silence pause sil eps br risa risas tos tose ruido pausa silencio música risos tosse ruído
    silêncio rire rires toux bruit musique soupir lachen husten geräusch musik risate rumore gelach
    смех кашель шум пауза tertawa gülüyor kicheko 笑 笑声 笑い 咳 咳嗽 噪音 雑音 웃음 ضحك हँसी
    """.split()
)
_ACTIONS = frozenset(
    """
    laughs laughing laughter chuckles giggles coughs coughing sneezes sighs breathes inhales exhales
    sniffs yawns clears cries crying speaks whispers whispering shouts sings barks barking crows
    crowing rings ringing slams ríe ríen tousse lacht hustet смеётся смеется кашляет
    """.split()
)
# A longer phrase with a listed word in it, such as (we heard a noise), is speech.
_MAX_TAG_WORDS, _MAX_ACTION_WORDS = 2, 4
# Du Bois's codes for how the words between them were said, as in <X a guess X> and <@ ha @>.
_VOICE_QUALITY = re.compile(r"<(x+|@+|q|vox|l\d|wh|mrc|par|pp?|ff?) .+ \1>", re.IGNORECASE)
_OTHER_BRACKETS = str.maketrans("（）【】〔〕⟨⟩［］｛｝＜＞", "()()()()[]{}<>")
_TIMED_PAUSE = re.compile(r"\d*[.,]\d+ ?s?")
_UNKNOWN_WORDS = re.compile(r"\s*(?:[xX]{2,}|\?{2,})?\s*")
_MAX_TAG_LENGTH = 40
# Ligatures, the shapes that Arabic letters take, the hyphen's doubles, and full- and half-width
# letters and digits. Text that is copied from a PDF file is full of them.
PRESENTATION_FORMS = re.compile(
    "[\u2010\u2011\ufb00-\ufdff\ufe70-\ufefc\uff10-\uff19\uff21-\uff3a\uff41-\uff5a\uff66-\uff9f]"
)
_SPACES = "\u200b▁"  # The zero-width space, and SentencePiece's sign for a space.
_MONGOLIAN_VOWEL_SEPARATOR = "\u180e"  # It is invisible, but changes the shape of its word.
_SMALL_CHEROKEE = re.compile("[\u13f8-\u13fd\uab70-\uabbf]+")
_ASCII_CASES: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "upper": str.upper,
    "keep": str,
}
_PLAIN_CHARACTERS = string.ascii_letters + string.digits + "' "
_MAY_BE_TAGGED = re.compile(r"[(\[<{（【〔⟨［｛＜*#@]|[xX][xX]|[yY]yy|YYY|\?\?\?")
_WORD_CACHE_SIZE = 200_000
_MAX_LETTER_CHARACTERS = 8

TextSpan = tuple[int, int]
Letter = Annotated[str, StringConstraints(pattern=r"^\S+$", max_length=_MAX_LETTER_CHARACTERS)]
LetterCase = Literal["lower", "upper", "keep"]


class TextPolicy(Settings):
    """How all text is normalised, in training and in scoring. Unless they are set, `case` and the
    keys from `initial_marks` on are inferred from the training transcripts."""

    case: LetterCase = "lower"
    """The letter case that text is converted to. If the transcripts are in upper case, the default
    is `upper`. If case tells letters apart, as in SAMPA, it is `keep`."""
    punctuation: Literal["drop", "keep"] = "drop"
    """Whether punctuation is removed, or is kept for the model to learn."""
    tags: Literal["drop", "keep"] = "drop"
    """What happens to transcribers' marks such as `[noise]`. A dropped tag is learned as silence,
    and a kept one as a single token."""
    brackets: Literal["tags", "speech"] = "tags"
    """Whether text in `[ ]`, `< >` and `{ }` is a tag or was spoken. Common labels, such as
    `[noise]`, are always tags."""
    alphabet: tuple[Letter, ...] = ()
    """The language's letters. Each is one token, however many characters it has, and none is ever
    dropped as punctuation."""
    initial_marks: str = ""
    """Punctuation marks that are letters at the start of a word, such as `'` or `!`."""
    final_marks: str = ""
    """Punctuation marks that are letters at the end of a word, such as `'` or `:`."""
    separators: str = ",;"
    """Punctuation marks that separate two words even with no space beside them. Other marks inside
    a word are kept."""
    dotless_i: bool = False
    """Whether I is the capital of ı, and İ that of i, as in Turkish."""
    replace: dict[Letter, Letter] = Field(default_factory=dict)
    """Look-alike characters, each mapped to the character that replaces it."""
    tag_labels: tuple[str, ...] = ()
    """Phrases that are tags even in round brackets, as `laughs` always is. If `xx` is listed, it is
    a tag without brackets."""
    capital_prefixes: tuple[str, ...] | None = None
    """If case is kept, what may stand before a capital inside a word, such as `Mc` or `isi`. Other
    such capitals that the model writes are corrected. With `null`, none is."""
    version: Literal[1, 2] = 1
    """The version of the normalisation rules. New runs use 2. In version 1, that of sonant 0.1.0,
    all punctuation separates words, and only `[ ]` and `< >` make tags."""

    def __hash__(self) -> int:
        return hash((self.case, self.alphabet))

    @cached_property
    def normalizer(self) -> "TextNormalizer":
        """The normaliser for these settings, which is built on first use."""
        return TextNormalizer(self)

    @cached_property
    def lower_cased(self) -> "TextPolicy":
        """The same policy, but with text converted to lower case."""
        return self.with_keys(case="lower")

    def with_keys(self, **keys: object) -> "TextPolicy":
        """Return a policy in which these keys have other values."""
        return TextPolicy.parse(self.dump() | keys)

    def apply(self, text: str) -> str:
        """Normalise a text. The result is composed Unicode (NFC), with single spaces."""
        return self.normalizer.apply(text)

    def split_letters(self, text: str) -> list[str]:
        """Split normalised text into letters, spaces and tags. The longest letter to fit wins."""
        if not (self.alphabet or TAG.search(text) or "\n" in text):
            return list(text)
        return self.normalizer.letter_pattern.findall(text)

    def dropped(self, text: str) -> Counter[str]:
        """Count the tags and characters that `apply` removes from a text."""
        return self.normalizer.dropped(text)

    def is_declared(self, letter: str) -> bool:
        """Return whether the `alphabet` lists a letter."""
        return letter in self.normalizer.alphabet

    def has_final_letter(self, marks: str) -> bool:
        """Return whether any of these marks would be a letter at the end of a word."""
        return any(mark in self.final_marks or self.is_declared(mark) for mark in marks)

    def merged_letters(self, texts: Iterable[str]) -> list[str]:
        """List the small letters, such as ß, that upper-casing the texts would make ambiguous."""
        if self.case != "upper":
            return []
        letters = set().union(*texts) - ({"ı"} if self.dotless_i else set())
        return sorted(c for c in letters if c.islower() and c.upper().lower() != c)

    def fold(self, text: str) -> str:
        """Convert the case, compose to NFC and remove invisible characters, but nothing else."""
        return self.normalizer.fold(text)


class TextNormalizer:
    """Applies a `TextPolicy`: it folds the characters, and removes tags and then punctuation."""

    def __init__(self, policy: TextPolicy) -> None:
        self._case, self._dotless_i = policy.case, policy.dotless_i
        self._is_version_1, self._keeps_tags = policy.version == 1, policy.tags == "keep"
        self._keeps_punctuation = policy.punctuation == "keep"
        self._labels = set(policy.tag_labels)
        self._brackets_are_speech = policy.brackets == "speech"
        self._marks = characters.WordMarks(
            policy.initial_marks, policy.final_marks, policy.separators
        )
        # A mark is replaced only once it has proved to be a letter, and a letter is not replaced
        # by a mark until then, or it might be dropped.
        late = {k: v for k, v in policy.replace.items() if not (k[0].isalpha() and v[0].isalpha())}
        early = {k: v for k, v in policy.replace.items() if k not in late}
        self._replace_letters, self._replace_marks = _Replacer(early), _Replacer(late)
        special = "".join(policy.replace) + ("Ii" if policy.dotless_i else "")
        plain = "".join(character for character in _PLAIN_CHARACTERS if character not in special)
        self._plain = re.compile(rf"[{plain}]*+(?<!')")
        self._word_cache: dict[str, str] = {}

        self.alphabet = frozenset(filter(None, map(self.fold, policy.alphabet)))
        letters = sorted(self.alphabet, key=lambda letter: (-len(letter), letter))
        self.letter_pattern = re.compile("|".join([TAG.pattern, *map(re.escape, letters), "."]))
        self._protected = re.compile("|".join(self._protected_patterns(letters)) or "(?!)")

    def _protected_patterns(self, letters: Iterable[str]) -> Iterable[str]:
        """Yield patterns for what is not punctuation: kept tags, and declared letters like `k'`."""
        if self._keeps_tags or self._is_version_1:
            yield TAG.pattern
        for letter in letters:
            if letter.isalnum():
                continue
            if self._is_version_1 or not self.alphabet.isdisjoint("‘’") or "'" not in letter:
                yield re.escape(letter)
            elif letter == "'":  # The marks of the policy say whether curly ones are letters too.
                yield letter
            else:
                yield re.escape(letter).replace("'", f"[{characters.APOSTROPHES}]")

    def apply(self, text: str) -> str:
        """Normalise a text."""
        if self._is_plain(text):  # Most lines of a language model's text.
            text = _ASCII_CASES[self._case](text)
            return " ".join(text.split()) if "  " in text else text.strip()
        text = self._drop_non_speech(self.fold(text))
        return unicodedata.normalize("NFC", self._replace_marks(text))

    def _drop_non_speech(self, folded: str) -> str:
        text = self._replace_tags(folded)
        return " ".join((text if self._keeps_punctuation else self._drop_punctuation(text)).split())

    def _is_plain(self, text: str) -> bool:
        """Return whether only the case needs changing: there is no tag, mark or closing quote."""
        if not self._plain.fullmatch(text) or "' " in text:
            return False
        lower = text.lower()
        return "xx" not in lower and "yyy" not in lower

    def fold(self, text: str) -> str:
        """Remove invisible characters, replace look-alike letters, convert the case and compose."""
        if not text.isprintable() or "▁" in text:
            kept = "" if self._is_version_1 else _MONGOLIAN_VOWEL_SEPARATOR
            text = "".join(char if char in kept else _clean_character(char) for char in text)
        if not (self._is_version_1 or text.isascii()):
            text = PRESENTATION_FORMS.sub(lambda match: plain_letters(match[0]), text)
        text = self._replace_letters(unicodedata.normalize("NFC", text))
        if self._case == "lower":
            text = text.replace("I", "ı") if self._dotless_i else text
            text = text.replace("İ", "i").lower()  # `lower` would leave a loose dot above the i.
            if not (self._is_version_1 or text.isascii()):  # Cherokee is written in its capitals.
                text = _SMALL_CHEROKEE.sub(lambda match: match[0].upper(), text)
        elif self._case == "upper":
            text = (text.replace("i", "İ") if self._dotless_i else text).upper()
        return unicodedata.normalize("NFC", text)

    def tag_spans(self, text: str) -> list[TextSpan]:
        """Return the spans of the tags in a text, which need not be folded."""
        if not _MAY_BE_TAGGED.search(text):
            return []
        if self._is_version_1:
            return [match.span() for match in TAG.finditer(text)]
        spans = find_tags(text, self._labels, self._brackets_are_speech)
        return [span for span in spans if not self._is_declared_mark(text[span[0]])]

    def _is_declared_mark(self, character: str) -> bool:
        """Return whether a bracket is a letter, as `<` is in Buckwalter's transliteration."""
        return character in self.alphabet and not character.isalpha()

    def _replace_tags(self, text: str) -> str:
        parts, position = [], 0
        for start, end in self.tag_spans(text):
            token = tag_to_token(text[start:end]) if self._keeps_tags else ""
            parts += [self._strip_brackets(text[position:start]), token]
            position = end
        return " ".join([*parts, self._strip_brackets(text[position:])])

    def _strip_brackets(self, speech: str) -> str:
        """Remove brackets from speech that would later be mistaken for a tag."""
        if self._is_version_1 or ("[" not in speech and "<" not in speech):
            return speech
        speech = TAG.sub(lambda match: match[0][1:-1], speech)
        is_nested = TAG.search(speech)
        return re.sub(r"[\[\]<>]", "", speech) if is_nested else speech

    def _drop_punctuation(self, text: str) -> str:
        """Remove punctuation, while a placeholder hides each protected tag and letter."""
        protected = self._protected.findall(text)
        text = self._protected.sub(LETTER_PLACEHOLDER, text) if protected else text
        if self._is_version_1:
            text = straighten_quotes(re.sub(r"(?<!\w)‘(.+?)’(?!\w)", r" \1 ", text))
        else:
            text = characters.drop_quotation_marks(text, self._marks.initial, self._marks.final)
        cached, drop = self._word_cache.get, self._drop_from_word
        text = " ".join([w if w.isalpha() else cached(w) or drop(w) for w in text.split()])
        if "'" in text:
            if self._is_version_1:  # Any apostrophes that open a word and close one were quotes.
                num_pairs = 1
                while num_pairs:
                    text, num_pairs = re.subn(r"(?<!\S)'(.*?)'(?!\S)", r"\1", text)
            text = " ".join(word for word in text.split() if word.strip("'"))
        if not protected:
            return text
        letters = (self._as_declared(letter) for letter in protected)
        return re.sub(LETTER_PLACEHOLDER, lambda _: next(letters), text)

    def _as_declared(self, letter: str) -> str:
        is_exact = letter in self.alphabet or TAG.fullmatch(letter)
        return letter if is_exact else straighten_quotes(letter)

    def _drop_from_word(self, word: str) -> str:
        if len(self._word_cache) >= _WORD_CACHE_SIZE:
            self._word_cache.clear()
        drop = (
            characters.split_at_punctuation if self._is_version_1 else self._marks.drop_punctuation
        )
        self._word_cache[word] = result = drop(word) or " "
        return result

    def dropped(self, text: str) -> Counter[str]:
        """Count the tags and characters that `apply` removes from a text."""
        if self._is_plain(text) and "'" not in text:
            return Counter()
        folded = self.fold(text)
        tags = Counter(folded[start:end] for start, end in self.tag_spans(folded))
        spoken = strip_tags(self._drop_non_speech(folded)) + "".join(tags.elements())
        lost = Counter(straighten_quotes(folded)) - Counter(straighten_quotes(spoken))
        del lost[" "]
        invisible = Counter(c for c in text if not _clean_character(c) and c not in folded)
        return lost + invisible + (Counter() if self._keeps_tags else tags)


class _Replacer:
    """Makes all of a table's replacements in one pass."""

    def __init__(self, table: Mapping[str, str]) -> None:
        self._table = table
        self._pattern = re.compile("|".join(map(re.escape, sorted(table, key=len, reverse=True))))

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._table[match[0]], text) if self._table else text


@cache
def plain_letters(character: str) -> str:
    """Return the plain letters of a presentation form, such as fi for the ligature ﬁ."""
    return "-" if character in "\u2010\u2011" else unicodedata.normalize("NFKC", character).strip()


@cache
def _clean_character(character: str) -> str:
    """Turn any kind of space into a plain one, and an invisible character into ""."""
    if character.isspace() or character in _SPACES:
        return " "
    if (
        unicodedata.category(character) in ("Cc", "Cf", "Cs")
        and character not in characters.JOINERS
    ):
        return ""
    return character


def read_alphabet(path: Path, encoding: str | None = None) -> list[str]:
    """Read a file of letters that are separated by spaces or new lines."""
    letters = []
    for where, line in read_lines(path, encoding):
        for letter in line.split():
            if len(letter) > _MAX_LETTER_CHARACTERS:
                reason = f"'{letter[:40]}' is too long for a letter."
                raise SonantError(f"{where}: {reason} Put spaces between the letters.")
            letters.append(letter)
    if not letters:
        raise SonantError(f"{path} is empty. List the letters, with spaces between them.")
    return list(dict.fromkeys(letters))


def detect_text_case(texts: Sequence[str]) -> Literal["lower", "upper"]:
    """Return `upper` if nearly all the texts are in upper case, and otherwise `lower`."""
    return "upper" if sum(text.isupper() for text in texts) > 0.9 * len(texts) else "lower"


def detect_vocabulary_case(words: Sequence[str]) -> LetterCase:
    """Return the case in which text would match a vocabulary that was normalised elsewhere."""
    cased = [word for word in words if word.lower() != word.upper() and not TAG.fullmatch(word)]
    if sum(map(str.islower, cased)) >= 0.99 * len(cased):
        return "lower"
    return "upper" if sum(map(str.isupper, cased)) >= 0.99 * len(cased) else "keep"


def find_tags(text: str, labels: Collection[str], brackets_hold_speech: bool) -> Iterator[TextSpan]:
    """Yield the span of each tag in a text, in order.

    `labels` are a corpus's own names for events, which are tags in any kind of brackets.
    """
    text, position = normalize_brackets(text), 0
    sentinel = (len(text), len(text))
    for start, end in [*_bracketed_tags(text, labels, brackets_hold_speech), sentinel]:
        for match in PLACEHOLDER.finditer(text, position, start):
            if match[0].lower() != "xx" or "xx" in labels:  # It may be the numeral in siglo XX.
                yield match.span()
        if start < end:
            yield start, end
        position = end


def _bracketed_tags(text: str, labels: Collection[str], hold_speech: bool) -> Iterator[TextSpan]:
    """Yield the spans of the bracketed groups that are tags and not speech."""
    position, is_markup = 0, "</" in text
    while match := BRACKETED.search(text, position):
        group, content = match[0], tag_content(match[0])
        if code := _VOICE_QUALITY.fullmatch(group):
            start, end = match.span()
            yield start, start + code.end(1)
            inner = _bracketed_tags(group[1:-1], labels, hold_speech)
            yield from ((start + 1 + left, start + 1 + right) for left, right in inner)
            yield end - code.end(1), end
            position = end
            continue
        if group[0] == "(" and 0 < len(content) < 5 and touches_word(text, *match.span()):
            is_tag = False  # A short label may as well be a suffix that is not always said.
        elif group[0] == "*":
            is_tag = is_tag_label(content, labels)
        elif (
            is_tag_label(content, labels)
            or _UNKNOWN_WORDS.fullmatch(content)
            or group.startswith("((")
            or (group[0] == "<" and is_markup)
        ):
            is_tag = True
        elif group[0] == "(":
            is_tag = bool(_TIMED_PAUSE.fullmatch(content))
        elif hold_speech or touches_word(text, *match.span()):
            is_tag = False
        else:  # Angle brackets round several words mark how they were said.
            is_tag = group[0] != "<" or " " not in content
        if is_tag:
            yield match.span()
        position = match.end() if is_tag else match.start() + 1


def normalize_brackets(text: str) -> str:
    """Replace other brackets, such as those of Chinese and Japanese, by ASCII ones."""
    return text if text.isascii() else text.translate(_OTHER_BRACKETS)


def mask_spans(text: str, tags: Iterable[TextSpan], filler: str) -> str:
    """Overwrite each character of the tags with `filler`, so that no position changes."""
    parts, position = [], 0
    for start, end in tags:
        parts += [text[position:start], filler * (end - start)]
        position = end
    return "".join([*parts, text[position:]])


def tag_content(group: str) -> str:
    """Return the text inside the brackets, in lower case and with single spaces."""
    return " ".join(normalize_brackets(group).strip("()[]<>{}*").lower().split())


def touches_word(text: str, start: int, end: int) -> bool:
    """Return whether the brackets at this span are part of a word, as in `ta[n]ga`."""
    neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
    return any(
        unicodedata.category(character)[0] in "LM" and not UNSPACED_CHARACTER.match(character)
        for character in neighbours
    )


def is_tag_label(content: str, labels: Collection[str] = ()) -> bool:
    """Return whether the text in brackets names an event, or says that speech is missing."""
    words = _tag_words(content)
    known = [_ACTIONS] if len(words) > _MAX_TAG_WORDS else [_ACTIONS, _EVENTS, _UNTRANSCRIBED]
    return content in labels or (
        len(words) <= _MAX_ACTION_WORDS and any(_is_in(word, *known) for word in words)
    )


def is_untranscribed_speech(tag: str) -> bool:
    """Return whether a tag stands for spoken words, as `xxx` does and `[noise]` does not."""
    content = tag_content(tag)
    return bool(
        _UNKNOWN_WORDS.fullmatch(content)
        or (PLACEHOLDER.fullmatch(content) and content[0] != "@")
        or any(_is_in(word, _UNTRANSCRIBED) for word in _tag_words(content))
    )


def _tag_words(content: str) -> list[str]:
    return re.findall(r"[^\s\d.,:;!?_/+=-]+", content)


def _is_in(word: str, *vocabularies: Collection[str]) -> bool:
    """Look a word up, allowing for Turkish rules, which lower INAUDIBLE to ınaudıble."""
    return any(word in words or word.replace("ı", "i") in words for words in vocabularies)


def tag_to_token(tag: str) -> str:
    """Rewrite a tag as a single token in the form of `TAG`, which scoring ignores."""
    if not TAG.fullmatch(tag):
        content = " ".join(re.sub(r"[()\[\]<>{}]", " ", normalize_brackets(tag)).split())
        tag = f"[{content[:_MAX_TAG_LENGTH] or '?'}]"
    return "_".join(tag.split())


def strip_tags(text: str) -> str:
    """Remove the tags that were kept in normalised text."""
    return " ".join(TAG.sub(" ", text).split())
