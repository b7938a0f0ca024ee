"""Explaining what text normalisation does to some transcripts, for `data check` and the plan."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from sonant.text import characters, normalizer
from sonant.text.characters import Homoglyph, format_code_points
from sonant.text.normalizer import PRESENTATION_FORMS, TextPolicy, plain_letters, tag_content
from sonant.text.orthography import MAX_SAMPLE_LINES, sample_lines

_MAX_EXAMPLES, _MAX_EXAMPLE_LENGTH = 3, 70
_POSITIONS = {"start": "at the start of", "inside": "inside", "end": "at the end of"}
_QUOTED = re.compile(r"(?<!\w)['‘’]\S.{0,200}?['’](?!\w)")
_MIN_DIGIT_SHARE = 0.02  # If fewer words have digits, those are words like mp3 and 1st.


class SpellingReport:
    """Describes each decision of a text policy that affects these transcripts.

    Each is a sentence for the user, with examples and the option that changes the decision.
    """

    def __init__(
        self, policy: TextPolicy, texts: Sequence[str], max_lines: int = MAX_SAMPLE_LINES
    ) -> None:
        self._policy, self._lines = policy, sample_lines(texts, max_lines)
        self._sample_note = "" if len(self._lines) == len(texts) else " in a sample"
        normalised = normalizer.strip_tags(" ".join(map(policy.apply, self._lines)))
        self._words = Counter(normalised.split())
        self._tokens = Counter(" ".join(self._lines).split())

    def decisions(self) -> list[str]:
        """Return a sentence for each decision."""
        return [
            *self._case(),
            *self._marks(),
            *self._quotation_marks(),
            *self._digits(),
            *self._replacements(),
            *self._brackets(),
            *self._missing_spaces(),
        ]

    def _examples(self, counts: Counter[str], separator: str = "  ") -> str:
        """Format the commonest examples, followed by the total count."""
        shown = [example[:_MAX_EXAMPLE_LENGTH] for example, _ in counts.most_common(_MAX_EXAMPLES)]
        return f"{separator.join(shown)}  (×{counts.total():,}{self._sample_note})"

    def _tokens_matching(self, pattern: str | re.Pattern[str]) -> Counter[str]:
        search = re.compile(pattern).search
        return Counter({token: count for token, count in self._tokens.items() if search(token)})

    def _changes(self, tokens: Counter[str]) -> str:
        """Format examples of what these words become when they are normalised."""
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
        """Describe the punctuation marks that remain in words as letters."""
        if self._policy.punctuation != "drop":
            return
        uses: dict[str, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for word, count in self._words.items():
            if word.isalpha() or not any(map(str.isalpha, word)):
                continue
            edges = {0: "start", len(word) - 1: "end"}
            for i, mark in enumerate(word):
                if mark == "'" or characters.is_mark(mark):
                    uses[mark][edges.get(i, "inside")][word] = count
        for mark, by_position in sorted(uses.items()):
            positions = [position for position in _POSITIONS if position in by_position]
            where = _join_items([_POSITIONS[position] for position in positions])
            words = sum(by_position.values(), Counter[str]())
            # One example of each position comes first.
            firsts = [by_position[position].most_common(1)[0][0] for position in positions]
            commonest = [word for word, _ in words.most_common(_MAX_EXAMPLES)]
            shown = list(dict.fromkeys(firsts + commonest))[:_MAX_EXAMPLES]
            examples = "  ".join(word[:_MAX_EXAMPLE_LENGTH] for word in shown)
            total = f"×{sum(self._words[word] for word in words):,}{self._sample_note}"
            sentence = f"{mark} is a letter {where} words: {examples}  ({total})."
            options = _join_items(list(self._options_that_drop(mark, positions)), "or")
            doubt = "pairs of them are quotation marks" if mark == "'" else "it is not"
            yield f"{sentence} If {doubt}, pass {options}." if options else sentence

    def _options_that_drop(self, mark: str, positions: Sequence[str]) -> Iterator[str]:
        """Yield the options that would make a mark punctuation in these positions.

        There is none for a declared letter, nor for an apostrophe that has no partner.
        """
        policy = self._policy
        shapes = characters.APOSTROPHES if mark == "'" else mark
        if policy.is_declared(mark) or policy.version == 1:
            return
        if "inside" in positions and mark != "'":
            yield _format_option("--separators", policy.separators + mark)
        edges = {"start": ("--initial-marks", policy.initial_marks)}
        if mark != "'":
            edges["end"] = ("--final-marks", policy.final_marks)
        for position, (option, marks) in edges.items():
            if position in positions and mark in marks:
                yield _format_option(option, "".join(c for c in marks if c not in shapes))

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
        """The digits that are letters, as tone numbers are, and as 7 is for a glottal stop."""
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
            words = {w: n for w, n in self._words.items() if not self.letter_digits.isdisjoint(w)}
            yield f"Digits are letters ({' '.join(digits)}): {self._examples(Counter(words))}."

    def _replacements(self) -> Iterator[str]:
        for typed, intended in self._policy.replace.items():
            pattern = "['‘’]" if typed == "'" else re.escape(typed)
            if not (tokens := self._tokens_matching(pattern)):
                continue
            if intended == "-".join(typed):
                yield f"In small letters, a prefix takes a hyphen: {self._changes(tokens)}."
            else:
                yield (
                    f"The look-alike {format_code_points(typed)} is written as "
                    f"{format_code_points(intended)}: {self._examples(tokens)}. "
                    "If they are two letters, list both in --alphabet."
                )
        if self._policy.version == 1:
            return
        forms = Counter[str]()
        for token, count in self._tokens_matching(PRESENTATION_FORMS).items():
            for form in PRESENTATION_FORMS.findall(token):
                if plain_letters(form) != form:
                    forms[f"{form} (U+{ord(form):04X}) → {plain_letters(form)}"] += count
        if forms:
            yield f"Presentation forms become plain letters: {self._examples(forms, ';  ')}."

    @cached_property
    def homoglyphs(self) -> list[Homoglyph]:
        """The look-alikes that are not replaced, because they may be two different letters."""
        return characters.find_homoglyphs(self._words, self._policy.alphabet)

    def may_be_speech(self, tag: str) -> bool:
        """Return whether a tag may be speech, because all its words are also spoken elsewhere."""
        words = self._policy.apply(tag_content(tag)).split() if self._is_ambiguous_tag(tag) else []
        return bool(words) and all(word in self._words for word in words)

    def _is_ambiguous_tag(self, tag: str) -> bool:
        """Return whether `--brackets speech` would turn a tag into words."""
        if normalizer.is_tag_label(tag_content(tag), self._policy.tag_labels):
            return False
        return normalizer.normalize_brackets(tag[0] + tag[-1]) in ("[]", "<>", "{}")

    def _brackets(self) -> Iterator[str]:
        """Describe which bracketed text is a tag, which is speech, and which is part of a word."""
        events, missing, others, spoken, in_words = (Counter[str]() for _ in range(5))
        for line in self._lines:
            spans = self._policy.normalizer.tag_spans(line)
            for tag in (line[start:end] for start, end in spans):
                if normalizer.is_untranscribed_speech(tag):
                    missing[tag] += 1
                else:
                    (others if self._is_ambiguous_tag(tag) else events)[tag] += 1
            speech = normalizer.normalize_brackets(normalizer.mask_spans(line, spans, " "))
            for match in normalizer.BRACKETED.finditer(speech):
                if match[0][0] == "*" or self._policy.version == 1:
                    continue
                if normalizer.touches_word(speech, *match.span()):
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
        marks = re.escape(self._policy.separators)
        if not marks or self._policy.version == 1:
            return
        tokens = self._tokens_matching(rf"[^\s\d{marks}][{marks}][^\W\d]")
        split = {token: n for token, n in tokens.items() if " " in self._policy.apply(token)}
        if split:
            yield (
                f"These are two words with no space between: {self._changes(Counter(split))}. "
                "If each is one word, use --separators."
            )


def describe_homoglyph(pair: Homoglyph) -> str:
    """Return the warning about a look-alike that is not replaced."""
    return (
        f"{format_code_points(pair.typed)} in {pair.example[:_MAX_EXAMPLE_LENGTH]} "
        f"(×{pair.count:,}) looks like {format_code_points(pair.intended)}. They are learned as "
        "two letters, unless --alphabet lists only one of them."
    )


def _format_option(name: str, marks: str) -> str:
    """Quote an option for the user's shell. Windows's Command Prompt knows only double quotes."""
    marks = "".join(dict.fromkeys(characters.straighten_quotes(marks)))
    if os.name != "nt" and not set(marks).isdisjoint("!\\$`"):
        return f"{name} {shlex.quote(marks)}"
    return '{} "{}"'.format(name, marks.replace('"', '\\"'))


def _join_items(items: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
