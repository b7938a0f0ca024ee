"""Options that several commands share."""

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
    Parameter(name="--plugin", help="A Python file or entry point with your own components."),
]
Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", help="KEY=VALUE: change one key of the recipe.")
]
Threads = Annotated[int | None, Parameter(help="CPU threads. By default, one for each core.")]
Quiet = Annotated[bool, Parameter(help="Show only warnings and errors.")]
HeadName = Annotated[str | None, Parameter(help="Decode with this head, not the model's own.")]
LmFiles = Annotated[
    tuple[Path, ...], Parameter(help="An ARPA file or a neural LM, in place of the model's own.")
]
UnitsOf = Annotated[str | None, Parameter(help="Write in the same units as this model or LM.")]
LexiconFile = Annotated[
    Path | None, Parameter(help="The words to decode, with their spellings or pronunciations.")
]
TextPaths = Annotated[tuple[str, ...], Parameter(name="TEXT")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]
Encoding = Annotated[
    str | None, Parameter(help="Of text files that are not in Unicode, such as cp1252.")
]
AllowCommands = Annotated[
    bool, Parameter(help="Run the shell commands that a corpus gives in place of audio files.")
]


@Parameter(name="*", group="Reading the data")
@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    where: Annotated[
        tuple[str, ...], Parameter(help="Keep what has these labels: speaker=a,b or age>=18.")
    ] = ()
    tier: Annotated[
        tuple[str, ...],
        Parameter(
            help="The transcript's tier or subtitle language: NAME, type=TYPE, participant=NAME."
        ),
    ] = ()
    column: Annotated[
        tuple[str, ...], Parameter(help="FIELD=NAME: which column is the text, audio, speaker…")
    ] = ()
    split: Annotated[
        tuple[str, ...], Parameter(help="ROLE=NAME: which split is for train, valid or test.")
    ] = ()
    transcript_suffix: Annotated[
        str | None, Parameter(help="Of the transcripts beside the recordings, e.g. .trn.")
    ] = None
    encoding: Encoding = None
    channel: Annotated[
        str, Parameter(help="mix (the default), a number from 0, or each on its own.")
    ] = "mix"
    allow_commands: AllowCommands = False

    def to_reading(self) -> "Reading":
        from sonant.corpus.options import Reading

        channel: Any = int(self.channel[:9]) if self.channel.isdecimal() else self.channel
        splits: dict[str, str] = {}
        for text in self.split:  # A role may be given several splits.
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
    case: Annotated[Literal["lower", "upper", "keep"] | None, Parameter(help="Letter case.")] = None
    punctuation: Annotated[
        Literal["drop", "keep"] | None, Parameter(help="Dropped by default.")
    ] = None
    tags: Annotated[
        Literal["drop", "keep"] | None, Parameter(help="Such as [noise]; dropped by default.")
    ] = None
    brackets: Annotated[
        Literal["tags", "speech"] | None,
        Parameter(help="What [ ], < > and { } hold; tags by default."),
    ] = None
    alphabet: Annotated[
        Path | None, Parameter(help="A file of the language's letters, such as ng or k'.")
    ] = None
    initial_marks: Annotated[
        str | None,
        Parameter(help="Marks that are letters at the start of a word.", allow_leading_hyphen=True),
    ] = None
    final_marks: Annotated[
        str | None,
        Parameter(help="Marks that are letters at the end of a word.", allow_leading_hyphen=True),
    ] = None
    separators: Annotated[
        str | None,
        Parameter(help="Marks that part two words without a space.", allow_leading_hyphen=True),
    ] = None
    dotless_i: Annotated[
        bool | None,
        Parameter(help="I is the capital of ı, as in Turkish.", negative="--no-dotless-i"),
    ] = None

    def to_settings(self, encoding: str | None = None) -> dict[str, Any]:
        """The keys of the text policy that were given."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        for key in ("initial_marks", "final_marks"):
            if "'" in given.get(key, ""):  # It stands for the curly ones too.
                given[key] = "".join(dict.fromkeys(f"{given[key]}‘’"))
        if self.alphabet:
            from sonant.text.normalizer import read_alphabet

            given["alphabet"] = read_alphabet(self.alphabet, encoding)
        return given

    def require_unset(self) -> None:
        for key in (key for key, value in vars(self).items() if value is not None):
            option = key.replace("_", "-")
            raise SonantError(f"A model brings its own text policy. Leave out --{option}.")


@Parameter(name="*", group="Decoding")
@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    head: HeadName = None
    greedy: Annotated[bool, Parameter(help="Decode with no search and no language model.")] = False
    beam: Annotated[int | None, Parameter(help="How many paths the search keeps.")] = None
    lm: LmFiles = ()
    lexicon: LexiconFile = None
    boost: Annotated[tuple[str, ...], Parameter(help="A word or phrase to favour.")] = ()
    boost_file: Annotated[
        tuple[Path, ...], Parameter(help="A file of words or phrases to favour, one on each line.")
    ] = ()
    search: Annotated[
        tuple[str, ...], Parameter(help="KEY=VALUE: a setting of the search, such as lm_weight=2.")
    ] = ()
    chunk_seconds: Annotated[
        float | None,
        Parameter(
            name="--chunk", help="Seconds that a streaming model hears at a time; 0 for all."
        ),
    ] = None
    pause_seconds: Annotated[
        float | None, Parameter(name="--pause", help="Seconds of quiet that end its utterance.")
    ] = None
    int8: Annotated[
        bool, Parameter(name="--int8", help="Run a pretrained encoder in 8 bits, faster.")
    ] = False
    device: Annotated[str, Parameter(help="cuda or cuda:N, to run the network on a GPU.")] = "cpu"
    threads: Threads = None

    def load_recognizer(
        self, model: str, plugins: tuple[str, ...], encoding: str | None = None, **search: object
    ) -> "Recognizer":
        from sonant.recognition.recognizer import load

        set_threads(self.threads)
        search |= _parse_key_values(self.search, "--search", "lm_weight=2")
        options: dict[str, Any] = vars(self) | {"search": search}
        options["boost"] = *self.boost, *options.pop("boost_file")
        del options["threads"]
        return load(model, plugins=plugins, encoding=encoding, **options)


def _parse_key_values(texts: tuple[str, ...], option: str, example: str) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise SonantError(f"{option} {text}: write KEY=VALUE, such as {example}.")
    return dict(text.split("=", 1) for text in texts)


def set_threads(count: int | None) -> None:
    import torch

    if count is not None and not 1 <= count <= 1024:
        raise SonantError(f"--threads {count}: give a number from 1 to 1,024.")
    torch.set_num_threads(count or default_num_threads())


DEFAULT_READING, DEFAULT_TEXT, DEFAULT_DECODING = ReadingOptions(), TextOptions(), DecodingOptions()
