"""The base class of every search, the hypotheses that a search returns, and greedy decoding."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import ClassVar, NamedTuple, Self

from sonant.search.lexicon import SearchLexicon
from sonant.search.scorers import Emissions, Scorer, SearchRoles, Token
from sonant.text.tokenizer import Tokenizer
from sonant.utils.errors import SonantError
from sonant.utils.settings import Component, RawConfig


class DecodedWord(NamedTuple):
    """A recognised word, and the tokens that spell it."""

    word: str
    tokens: Sequence[Token]
    hotword: int | None = None
    """A number that the words of one hotword phrase share, or `None` for an ordinary word."""


class Hypothesis(NamedTuple):
    """One candidate transcript of an utterance. A higher score is better."""

    words: list[DecodedWord]
    score: float = 0.0


Searcher = Callable[[Scorer], list[list[Hypothesis]]]
"""Decodes a batch, and returns one or more hypotheses for each utterance, the best first."""
OnlineSearcher = Callable[[Emissions], list[DecodedWord]]
"""Takes all the frames so far of an utterance that is still growing, and returns the best words."""


class SearchSettings(Component):
    """A decoding algorithm, which turns a head's scores into words."""

    is_greedy: ClassVar[bool] = False
    """Whether this is plain greedy decoding, which tuning replaces by the head's default search."""
    uses_networks: ClassVar[bool] = True
    """Whether the search consults a network. If so it is slower, and is tuned even without an
    n-gram LM. If not, it is tuned only when there is such an LM."""
    is_safer_than_greedy: ClassVar[bool] = False
    """Whether to keep the tuned search even if greedy decoding scores better on validation data."""
    tuning_steps: ClassVar[tuple[Mapping[str, float], ...]] = ()
    """The tunable weights, as the steps that the tuner tries in turn, forwards and backwards.
    Each step maps one or more settings to the amount by which they change together."""

    def validate_for(self, roles: SearchRoles, language: SearchLexicon) -> str | None:
        """Return why the search cannot run with heads of these roles, or `None` if it can."""
        return None

    def unused_settings(self, roles: SearchRoles, language: SearchLexicon) -> dict[str, str]:
        """Return the settings that would have no effect, each with the reason."""
        return {}

    def can_use_lm(self, scorer: Scorer) -> bool:
        """Return whether the search can apply an LM to the scores that `scorer` gives."""
        return False

    def adapted_to(self, language: SearchLexicon) -> "SearchSettings":
        """Return this search, or a variant of it that can use all the LMs in `language`."""
        return self

    def shares_settings_with(self, other: "SearchSettings") -> bool:
        """Return whether this search's values still suit if the user switches to `other`'s kind."""
        return other.kind == self.kind

    def hotword_passes(self) -> Sequence["SearchSettings"]:
        """Return the settings of the extra passes that look for hotwords, in the order to run."""
        raise SonantError(f"The search '{self.kind}' cannot boost phrases. Leave out --boost.")

    def build(self, language: SearchLexicon) -> Searcher:
        """Return the function that runs the search, with this vocabulary and these LMs."""
        raise NotImplementedError

    def build_online(self, language: SearchLexicon) -> Callable[[], OnlineSearcher] | None:
        """Return a function that starts searching one streamed utterance, if the search can."""
        return None

    @property
    def relative_cost(self) -> float:
        """A number in proportion to the decoding time, among searches of this kind."""
        return 1

    @property
    def oov_penalty(self) -> float:
        """How much less an out-of-vocabulary (OOV) word scores than a word that the LM knows."""
        return 0.0

    def tuning_start(self, roles: SearchRoles, language: SearchLexicon, vocabulary: str) -> Self:
        """Return the settings that tuning starts from, with an `open` or `closed` vocabulary."""
        return self

    def refinement_steps(
        self, roles: SearchRoles, language: SearchLexicon
    ) -> Sequence[Mapping[str, float]]:
        """Return the steps that replace `tuning_steps` if `tuning_start` is known to be near the
        best for such a model, and otherwise none. The tuner takes them only on clear evidence."""
        return ()

    def tuning_beam(self) -> RawConfig:
        """Return any change to the beam that matters more than the weights, and is tried first."""
        return {}

    def wider_beams(self) -> list[RawConfig]:
        """Return ever more thorough settings, to be tried once the weights are tuned."""
        return []

    def scaled_lm_weights(self, factor: float) -> RawConfig:
        """Return the changes that multiply the influence of the LMs by `factor`."""
        return {}

    def fallback_search(
        self, roles: SearchRoles, language: SearchLexicon, greedy_wer: float
    ) -> "SearchSettings | None":
        """Return another kind of search to tune as well, if it may beat this one on this model."""
        return None

    def blend_with(self, fallback: "SearchSettings") -> "SearchSettings":
        """Return a compromise with the tuned `fallback_search`, as one more start for tuning."""
        return fallback

    def describe(self, unused: Collection[str] = ()) -> str:
        """Return the kind and the tunable weights in one line, without the `unused` settings."""
        keys = dict.fromkeys(key for step in self.tuning_steps for key in step if key not in unused)
        return ", ".join([self.kind, *(f"{key} {getattr(self, key):g}" for key in keys)])


class GreedySettings(SearchSettings):
    """Greedy decoding: the most likely token at each step, from one head and with no LM."""

    kind: str = "greedy"
    is_greedy: ClassVar[bool] = True
    uses_networks: ClassVar[bool] = False

    def build(self, language: SearchLexicon) -> Searcher:
        return partial(_greedy_search, language.tokenizer)


def _greedy_search(tokenizer: Tokenizer, scorer: Scorer) -> list[list[Hypothesis]]:
    return [[Hypothesis(tokens_to_words(tokenizer, tokens))] for tokens in scorer.best_path()]


def tokens_to_words(tokenizer: Tokenizer, tokens: Sequence[Token]) -> list[DecodedWord]:
    """Group tokens into words, without a lexicon."""
    words = tokenizer.decode_words([token.id for token in tokens])
    return [DecodedWord(word, tokens[span.start : span.stop]) for word, span in words]
