"""The words of a model that writes capitals and punctuation itself, as tokens of their own.

Such tokens are not sounds. A CTC model writes a full stop anywhere in the pause after a sentence,
so a mark must not count in its word's times. A capital competes with its small letter, so the model
may write both for one sound, or write a capital and miss the space before it.
"""

from collections.abc import Iterator, Sequence

from sonant.search.base import DecodedWord
from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Token
from sonant.text.characters import capital_prefix, is_mark
from sonant.text.normalizer import TextPolicy
from sonant.text.tokenizer import Tokenizer

_MIN_WORD_LETTERS = 3
"""A stray capital begins a new word if there are this many letters on each side of the cut."""


def unspoken_token_ids(tokenizer: Tokenizer, policy: TextPolicy) -> set[int]:
    """Return the ids of the tokens that are only punctuation, and never letters."""
    if policy.punctuation == "drop" or tokenizer.is_phonetic:
        return set()
    return {
        index
        for index, token in enumerate(map(str.strip, tokenizer.tokens))
        if token and all(is_mark(c) and c not in policy.initial_marks for c in token)
        if not policy.has_final_letter(token)
    }


def spoken_tokens(tokens: Sequence[Token], unspoken: set[int]) -> Sequence[Token]:
    """Return a word's tokens without the marks at its edges, unless it has nothing else."""
    kept = [i for i, token in enumerate(tokens) if token.id not in unspoken]
    return tokens[kept[0] : kept[-1] + 1] if kept else tokens


class WrittenWords:
    """Corrects the stray capitals in decoded words, and leaves each with only its spoken tokens.

    It changes nothing for a model that has neither capitals nor punctuation.
    """

    def __init__(self, language: SearchLexicon, hotwords: Sequence[str]) -> None:
        self._language, self._policy = language, language.policy
        self._unspoken = unspoken_token_ids(language.tokenizer, self._policy)
        self._hotwords = set(map(_letters, self._policy.apply(" ".join(hotwords)).split()))
        self._prefixes = self._policy.capital_prefixes if self._policy.case == "keep" else None

    def __call__(self, words: Sequence[DecodedWord]) -> Sequence[DecodedWord]:
        if self._prefixes is not None:
            words = [new for word in words for new in self._correct_capitals(word)]
        if self._unspoken:
            words = [w._replace(tokens=spoken_tokens(w.tokens, self._unspoken)) for w in words]
        return words

    def _correct_capitals(self, word: DecodedWord) -> Iterator[DecodedWord]:
        """Yield the word as it should be written, or the words that it runs together."""
        texts = [self._language.tokenizer.tokens[token.id].strip() for token in word.tokens]
        is_spelt_out = "".join(texts) == word.word  # It is not if the tokens are phones.
        if not is_spelt_out or word.word == word.word.lower() or self._is_known(word.word):
            yield word
            return
        tokens, texts = _merge_cases(word.tokens, texts)
        if not self._is_stray("".join(texts)):
            yield DecodedWord("".join(texts), tokens)
            return
        start = 0
        for i in range(1, len(texts)):
            before, rest = "".join(texts[start:i]), "".join(texts[i:])
            if capital_prefix(before + texts[i]) != before or self._is_allowed(before, rest):
                continue
            if min(len(_letters(before)), len(_letters(rest))) >= _MIN_WORD_LETTERS:
                yield DecodedWord(before, tokens[start:i])
                start = i
            else:
                texts[i] = self._policy.lower_cased.fold(texts[i])
        yield DecodedWord("".join(texts[start:]), tokens[start:])

    def _is_known(self, word: str) -> bool:
        is_listed = word in self._language.lm_word_ids or word in (self._language.lexicon or ())
        return is_listed or _letters(word) in self._hotwords

    def _is_stray(self, word: str) -> bool:
        prefix = capital_prefix(word)
        return bool(prefix) and not self._is_allowed(prefix, word[len(prefix) :])

    def _is_allowed(self, before: str, rest: str) -> bool:
        """Return whether the transcripts have words in the pattern of `before + rest`."""
        prefixes = self._prefixes or ()
        if (before + rest).isupper():
            return any(prefix.isupper() for prefix in prefixes)
        return before.lstrip("".join(filter(is_mark, before))) in prefixes


def _letters(word: str) -> str:
    return "".join(filter(str.isalpha, word))


def _merge_cases(tokens: Sequence[Token], texts: Sequence[str]) -> tuple[list[Token], list[str]]:
    """Where adjacent frames have a letter in both cases, keep the likelier. They are one sound."""
    merged = [(tokens[0], texts[0])]
    for token, text in zip(tokens[1:], texts[1:], strict=True):
        last, last_text = merged[-1]
        if text != last_text and text.lower() == last_text.lower() and token.start <= last.end:
            best, text = max(merged.pop(), (token, text), key=lambda pair: pair[0].probability)
            token = best._replace(start=last.start, end=token.end)
        merged.append((token, text))
    return [token for token, _ in merged], [text for _, text in merged]
