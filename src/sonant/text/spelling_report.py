"""What a text policy does to some transcripts, in sentences for `data check` and the plan."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from sonant.text.characters import (
    APOSTROPHES,
    Homoglyph,
    find_homoglyphs,
    format_code_points,
    is_mark,
    straighten_quotes,
)
from sonant.text.normalizer import (
    BRACKETED,
    PRESENTATION_FORMS,
    TextPolicy,
    is_tag_label,
    is_untranscribed_speech,
    mask_spans,
    normalize_brackets,
    plain_letters,
    strip_tags,
    tag_content,
    touches_word,
)
from sonant.text.orthography import MAX_SAMPLE_LINES, sample_lines

_MAX_EXAMPLES, _MAX_EXAMPLE_LENGTH = 3, 70
_PLACES = {"start": "at the start of", "inside": "inside", "end": "at the end of"}
_QUOTED = re.compile(r"(?<!\w)['‘’]\S.{0,200}?['’](?!\w)")
_MIN_DIGIT_SHARE = 0.02  # Of words. In fewer, digits are those of mp3 and 1st.


class SpellingReport:
    """Each decision that shapes these transcripts, with examples and the option that changes it."""

    def __init__(
        self, policy: TextPolicy, texts: Sequence[str], most_lines: int = MAX_SAMPLE_LINES
    ) -> None:
        self._policy, self._lines = policy, sample_lines(texts, most_lines)
        self._sample_note = "" if len(self._lines) == len(texts) else " in a sample"
        normalised = strip_tags(" ".join(map(policy.apply, self._lines)))
        self._words = Counter(normalised.split())
        self._tokens = Counter(" ".join(self._lines).split())

    def decisions(self) -> list[str]:
        return [
            *self._case(),
            *self._marks(),
            *self._digits(),
            *self._replacements(),
            *self._brackets(),
            *self._missing_spaces(),
        ]

    def _examples(self, found: Counter[str], separator: str = "  ") -> str:
        shown = [example[:_MAX_EXAMPLE_LENGTH] for example, _ in found.most_common(_MAX_EXAMPLES)]
        return f"{separator.join(shown)}  (×{found.total():,}{self._sample_note})"

    def _tokens_matching(self, pattern: str | re.Pattern[str]) -> Counter[str]:
        search = re.compile(pattern).search
        return Counter({token: count for token, count in self._tokens.items() if search(token)})

    def _changes(self, tokens: Counter[str]) -> str:
        changes = Counter[str]()
        for token, count in tokens.items():
            changes[f"{token} → {self._policy.apply(token)}"] += count
        return self._examples(changes, ";  ")

    def _case(self) -> Iterator[str]:
        if self._policy.case == "keep" and (mixed := self._tokens_matching(r"\w[A-Z]")):
            yield f"Letter case is kept: {self._examples(mixed)}. To change that, use --case."
        elif self._policy.dotless_i:
            tokens = self._tokens_matching("[İı]" if self._policy.case == "upper" else "[Iİ]")
            examples = f": {self._changes(tokens)}" if tokens else ""
            yield f"I is the capital of ı, and İ of i{examples}. If not, pass --no-dotless-i."

    def _marks(self) -> Iterator[str]:
        found: defaultdict[str, defaultdict[str, Counter[str]]]
        found = defaultdict(lambda: defaultdict(Counter))
        for word, count in self._words.items() if self._policy.punctuation == "drop" else ():
            if word.isalpha() or not any(map(str.isalpha, word)):
                continue
            places = {0: "start", len(word) - 1: "end"}
            for at, mark in enumerate(word):
                if mark == "'" or is_mark(mark):
                    found[mark][places.get(at, "inside")][word] = count
        for mark, by_place in sorted(found.items()):
            places_used = [place for place in _PLACES if place in by_place]
            where = _join_items([_PLACES[place] for place in places_used])
            words = sum(by_place.values(), Counter[str]())
            # One example of each place comes first.
            firsts = [by_place[place].most_common(1)[0][0] for place in places_used]
            shown = [
                *dict.fromkeys([*firsts, *(word for word, _ in words.most_common(_MAX_EXAMPLES))])
            ]
            examples = "  ".join(word[:_MAX_EXAMPLE_LENGTH] for word in shown[:_MAX_EXAMPLES])
            total = sum(self._words[word] for word in words)
            sentence = (
                f"{mark} is a letter {where} words: {examples}  (×{total:,}{self._sample_note})."
            )
            options = _join_items(list(self._options_that_drop(mark, places_used)), "or")
            doubt = "pairs of them are quotation marks" if mark == "'" else "it is not"
            yield f"{sentence} If {doubt}, pass {options}." if options else sentence
        yield from self._quotation_marks()

    def _options_that_drop(self, mark: str, places: Sequence[str]) -> Iterator[str]:
        """An apostrophe that has no partner is always kept, as is a declared letter."""
        policy, shapes = self._policy, APOSTROPHES if mark == "'" else mark
        if policy.is_declared(mark) or policy.version == 1:
            return
        if "inside" in places and mark != "'":
            yield _format_option("--separators", policy.separators + mark)
        edges = {"start": ("--initial-marks", policy.initial_marks)}
        edges |= {} if mark == "'" else {"end": ("--final-marks", policy.final_marks)}
        for place, (option, marks) in edges.items():
            if place in places and mark in marks:
                yield _format_option(
                    option, "".join(other for other in marks if other not in shapes)
                )

    def _quotation_marks(self) -> Iterator[str]:
        dropped = Counter[str]()
        for line in self._lines:
            if _QUOTED.search(line) and self._policy.dropped(line)["'"]:
                dropped[_QUOTED.findall(line)[0]] += 1
        if dropped:
            sentence = f"Apostrophes round words are quotation marks: {self._examples(dropped)}."
            option = _format_option("--initial-marks", self._policy.initial_marks + "'")
            is_settled = self._policy.version == 1 or "‘" in self._policy.initial_marks
            yield sentence if is_settled else f"{sentence} If they are letters, pass {option}."

    @cached_property
    def letter_digits(self) -> set[str]:
        """Those that are letters, as 7 is for a glottal stop and as tone numbers are."""
        attached, alone = Counter[str](), Counter[str]()
        for word, count in self._words.items():
            if not word.isalpha():
                digits = dict.fromkeys(filter(str.isdigit, word), count)
                (attached if any(map(str.isalpha, word)) else alone).update(digits)
        if attached.total() < max(_MIN_DIGIT_SHARE * self._words.total(), 2):
            return set()
        return {digit for digit, count in attached.items() if count >= 4 * alone[digit]}

    def _digits(self) -> Iterator[str]:
        if digits := sorted(self.letter_digits):
            having = {w: n for w, n in self._words.items() if not self.letter_digits.isdisjoint(w)}
            yield f"Digits are letters ({' '.join(digits)}): {self._examples(Counter(having))}."

    def _replacements(self) -> Iterator[str]:
        for typed, meant in self._policy.replace.items():
            pattern = "['‘’]" if typed == "'" else re.escape(typed)
            if not (tokens := self._tokens_matching(pattern)):
                continue
            if meant == "-".join(typed):
                yield f"In small letters, a prefix takes a hyphen: {self._changes(tokens)}."
            else:
                yield (
                    f"The look-alike {format_code_points(typed)} is written as "
                    f"{format_code_points(meant)}: {self._examples(tokens)}. "
                    "If they are two letters, list both in --alphabet."
                )
        forms = Counter[str]()
        for token, count in self._tokens_matching(PRESENTATION_FORMS).items():
            for form in PRESENTATION_FORMS.findall(token) if self._policy.version > 1 else ():
                if plain_letters(form) != form:
                    forms[f"{form} (U+{ord(form):04X}) → {plain_letters(form)}"] += count
        if forms:
            yield f"Presentation forms become plain letters: {self._examples(forms, ';  ')}."

    @cached_property
    def homoglyphs(self) -> list[Homoglyph]:
        """Those that remain, because the text does not show them to be one letter."""
        return find_homoglyphs(self._words, self._policy.alphabet)

    def may_be_speech(self, tag: str) -> bool:
        """Whether all of its words are also said elsewhere."""
        words = self._policy.apply(tag_content(tag)).split() if self._is_ambiguous_tag(tag) else []
        return bool(words) and all(word in self._words for word in words)

    def _is_ambiguous_tag(self, tag: str) -> bool:
        """Whether `--brackets speech` would make words of it."""
        is_bracketed = normalize_brackets(tag[0] + tag[-1]) in ("[]", "<>", "{}")
        return is_bracketed and not is_tag_label(tag_content(tag), self._policy.tag_labels)

    def _brackets(self) -> Iterator[str]:
        events, missing, others, spoken, in_words = (Counter[str]() for _ in range(5))
        for line in self._lines:
            spans = self._policy.normalizer.tag_spans(line)
            for tag in (line[start:end] for start, end in spans):
                kind = others if self._is_ambiguous_tag(tag) else events
                (missing if is_untranscribed_speech(tag) else kind)[tag] += 1
            speech = normalize_brackets(mask_spans(line, spans, " "))
            for match in BRACKETED.finditer(speech) if self._policy.version > 1 else ():
                if match[0][0] == "*":
                    continue
                if touches_word(speech, *match.span()):
                    before = speech[max(match.start() - _MAX_EXAMPLE_LENGTH, 0) : match.start()]
                    after = speech[match.end() : match.end() + _MAX_EXAMPLE_LENGTH]
                    in_words[before.rpartition(" ")[2] + match[0] + after.partition(" ")[0]] += 1
                elif any(map(str.isalnum, match[0])):
                    spoken[match[0]] += 1
        fate = "are one symbol each" if self._policy.tags == "keep" else "are not taught as speech"
        if events:
            yield f"Transcribers' marks {fate}: {self._examples(events)}. See --tags."
        if missing:
            yield f"Marks for untranscribed speech {fate}: {self._examples(missing)}. See --tags."
        if others:
            yield (
                f"Other notes in brackets {fate}: {self._examples(others)}. "
                "If these words were said, pass --brackets speech."
            )
        if spoken:
            yield (
                f"Words in these brackets are speech: {self._examples(spoken)}. "
                "Put any that were not said in (( ))."
            )
        if in_words and self._policy.punctuation == "drop":
            yield f"Brackets inside words are taken out: {self._changes(in_words)}."

    def _missing_spaces(self) -> Iterator[str]:
        if not (marks := re.escape(self._policy.separators)) or self._policy.version == 1:
            return
        tokens = self._tokens_matching(rf"[^\s\d{marks}][{marks}][^\W\d]")
        split = {token: n for token, n in tokens.items() if " " in self._policy.apply(token)}
        if split:
            yield (
                f"These are two words with no space between: {self._changes(Counter(split))}. "
                "If each is one word, use --separators."
            )


def describe_homoglyph(pair: Homoglyph) -> str:
    return (
        f"{format_code_points(pair.typed)} in {pair.example[:_MAX_EXAMPLE_LENGTH]} "
        f"(×{pair.count:,}) looks like {format_code_points(pair.intended)}. They are learned as two "  # noqa: E501
        "letters, unless --alphabet lists only one of them."
    )


def _format_option(name: str, marks: str) -> str:
    """As it is typed in a shell. Windows's Command Prompt knows only double quotes."""
    marks = "".join(dict.fromkeys(straighten_quotes(marks)))
    if os.name != "nt" and not set(marks).isdisjoint("!\\$`"):
        return f"{name} {shlex.quote(marks)}"
    return '{} "{}"'.format(name, marks.replace('"', '\\"'))


def _join_items(items: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
