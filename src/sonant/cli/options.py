"""Command-line options that several commands share.

The docstring of each field of the option groups is its text in `--help`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from sonant.utils.errors import SonantError
from sonant.utils.parallel import default_num_threads

if TYPE_CHECKING:
    from sonant.corpus.options import Reading
    from sonant.recognition.recognizer import Recognizer

Plugins = Annotated[
    tuple[str, ...],
    Parameter(name="--plugin", help="Load custom components from a Python file or entry point."),
]
Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", help="Override a key of the recipe, as KEY=VALUE.")
]
Threads = Annotated[int | None, Parameter(help="The number of CPU threads. Default: one per core.")]
Quiet = Annotated[bool, Parameter(help="Show only warnings and errors.")]
HeadName = Annotated[str | None, Parameter(help="Use this head instead of the main one.")]
LmFiles = Annotated[
    tuple[Path, ...], Parameter(help="Use this ARPA file or neural LM instead of the model's LM.")
]
UnitsOf = Annotated[str | None, Parameter(help="Reuse the tokenizer of this model or neural LM.")]
LexiconFile = Annotated[
    Path | None, Parameter(help="A file of the words to decode, with spellings or pronunciations.")
]
TextPaths = Annotated[tuple[str, ...], Parameter(name="TEXT")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]
Encoding = Annotated[
    str | None, Parameter(help="The encoding of text files that are not Unicode, such as cp1252.")
]
AllowCommands = Annotated[
    bool, Parameter(help="Run the shell commands that a corpus lists in place of audio files.")
]
_Marks = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*", group="Reading the data")
@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """The options that control how a corpus is read."""

    where: tuple[str, ...] = ()
    """Keep only the utterances whose labels match a condition, such as speaker=a,b or age>=18."""
    tier: tuple[str, ...] = ()
    """Choose the tier or subtitle language to read, as NAME, type=TYPE or participant=NAME."""
    column: tuple[str, ...] = ()
    """Say which column of a table holds a field such as text, audio or speaker, as FIELD=NAME."""
    split: tuple[str, ...] = ()
    """Say which split to use for the role train, valid or test, as ROLE=NAME."""
    transcript_suffix: str | None = None
    """The suffix of the transcript files beside the recordings, such as .trn."""
    encoding: Encoding = None
    channel: str = "mix"
    """Use one channel (a number from 0), their average (mix, the default), or each separately."""
    allow_commands: AllowCommands = False

    def to_reading(self) -> "Reading":
        """Parse the options into the `Reading` that the corpus readers take."""
        from sonant.corpus.options import Reading

        channel: Any = int(self.channel[:9]) if self.channel.isdecimal() else self.channel
        splits: dict[str, str] = {}
        for text in self.split:  # One role may be given several splits.
            for role, names in _parse_key_values((text,), "--split", "train=tr").items():
                splits[role] = f"{splits[role]},{names}" if role in splits else names
        return Reading(
            where=self.where,
            tiers=self.tier,
            columns=_parse_key_values(self.column, "--column", "text=sentence"),
            splits=splits,
            transcript_suffix=self.transcript_suffix,
            encoding=self.encoding,
            channel=channel,
            allow_commands=self.allow_commands,
        )


@Parameter(name="*", group="Normalising text")
@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """The options that control text normalisation. `None` means that an option was not given."""

    case: Literal["lower", "upper", "keep"] | None = None
    """Convert the text to lower or upper case, or keep its case."""
    punctuation: Literal["drop", "keep"] | None = None
    """Drop punctuation (the default), or keep it."""
    tags: Literal["drop", "keep"] | None = None
    """Drop tags such as [noise] (the default), or keep them."""
    brackets: Literal["tags", "speech"] | None = None
    """Treat text inside [ ], < > and { } as tags (the default), or as speech."""
    alphabet: Path | None = None
    """A file that lists the language's letters, including those such as ng or k'."""
    initial_marks: _Marks = None
    """Punctuation marks that count as letters at the start of a word."""
    final_marks: _Marks = None
    """Punctuation marks that count as letters at the end of a word."""
    separators: _Marks = None
    """Punctuation marks that separate two words without a space."""
    dotless_i: Annotated[bool | None, Parameter(negative="--no-dotless-i")] = None
    """Treat I as the capital of ı, as in Turkish."""

    def to_settings(self, encoding: str | None = None) -> dict[str, Any]:
        """Return the options that were given, as keys of the recipe's text settings."""
        settings = {key: value for key, value in vars(self).items() if value is not None}
        for key in ("initial_marks", "final_marks"):
            if "'" in settings.get(key, ""):  # A straight apostrophe includes the curly ones.
                settings[key] = "".join(dict.fromkeys(f"{settings[key]}‘’"))
        if self.alphabet:
            from sonant.text.normalizer import read_alphabet

            settings["alphabet"] = read_alphabet(self.alphabet, encoding)
        return settings

    def require_unset(self) -> None:
        """Raise an error if any option was given. Call this when a model decides the settings."""
        for key, value in vars(self).items():
            if value is not None:
                option = key.replace("_", "-")
                raise SonantError(f"A model has its own text normalisation. Leave out --{option}.")


@Parameter(name="*", group="Decoding")
@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """The options that control how a model is loaded and decoded."""

    head: HeadName = None
    greedy: bool = False
    """Decode greedily, with no beam search and no language model."""
    beam: int | None = None
    """The beam size, which is the number of hypotheses that the search keeps."""
    lm: LmFiles = ()
    lexicon: LexiconFile = None
    boost: tuple[str, ...] = ()
    """A hotword, which is a word or phrase that the search should favour."""
    boost_file: tuple[Path, ...] = ()
    """A file of hotwords, with one word or phrase on each line."""
    search: tuple[str, ...] = ()
    """Override a setting of the search, as KEY=VALUE, such as lm_weight=2."""
    chunk_seconds: Annotated[float | None, Parameter(name="--chunk")] = None
    """The chunk size of a streaming model, in seconds. With 0, it sees whole utterances."""
    pause_seconds: Annotated[float | None, Parameter(name="--pause")] = None
    """The seconds of silence after which a streaming model ends an utterance (endpointing)."""
    int8: Annotated[bool, Parameter(name="--int8")] = False
    """Quantise a pretrained encoder to 8 bits, which makes it faster."""
    device: str = "cpu"
    """The device to run the network on: cpu (the default), cuda or cuda:N."""
    threads: Threads = None

    def load_recognizer(
        self,
        model: str,
        plugins: tuple[str, ...],
        encoding: str | None = None,
        punctuate: bool = False,
        **search: object,
    ) -> "Recognizer":
        """Set the number of threads, and load `model` with these options.

        `search` holds further settings of the search, which `--search` overrides.
        """
        from sonant.recognition.recognizer import load

        set_threads(self.threads)
        search |= _parse_key_values(self.search, "--search", "lm_weight=2")
        kwargs: dict[str, Any] = vars(self) | {"search": search}
        kwargs["boost"] = *self.boost, *kwargs.pop("boost_file")
        del kwargs["threads"]
        return load(model, plugins=plugins, encoding=encoding, punctuate=punctuate, **kwargs)


DEFAULT_READING = ReadingOptions()
DEFAULT_TEXT = TextOptions()
DEFAULT_DECODING = DecodingOptions()


def _parse_key_values(texts: tuple[str, ...], option: str, example: str) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise SonantError(f"{option} {text}: write KEY=VALUE, such as {example}.")
    return dict(text.split("=", 1) for text in texts)


def set_threads(count: int | None) -> None:
    """Set the number of PyTorch's CPU threads. `None` means one for each core."""
    import torch

    if count is not None and not 1 <= count <= 1024:
        raise SonantError(f"--threads {count}: give a number from 1 to 1,024.")
    torch.set_num_threads(count or default_num_threads())
