"""What a model file holds, for someone who is deciding whether to use it or to share it."""

from collections.abc import Iterator
from dataclasses import dataclass

from sonant.errors import SonantError
from sonant.files import Location
from sonant.model.files import MODEL_FORMAT, model_path
from sonant.model.heads.base import TextHead
from sonant.model.model import Model
from sonant.model.privacy import without_paths
from sonant.model.record import RecordedScore
from sonant.recognition.model_file import load_model
from sonant.settings import Document


@dataclass(frozen=True)
class Contents:
    file: str
    bytes: int
    format_version: int
    written_by: str
    network: str
    parameters: int
    heads: dict[str, str]
    search: str
    lm: str | None
    words: int
    """How many different words are written out in it."""
    trained_on: int | None
    """A count of utterances. It is `None` if the file has no record."""
    validated_on: int | None
    scores: list[Document]
    reveals: list[str]
    """What someone who has the file can learn about its data, in sentences."""

    def rows(self) -> Iterator[tuple[str, str]]:
        size = f"{self.bytes / 1e6:.1f} MB"
        yield "File", f"{self.file}, {size}, format {self.format_version}, from {self.written_by}"
        yield "Network", f"{self.network}, {self.parameters / 1e6:.2f}M parameters"
        yield "Heads", ", ".join(f"{name} ({text})" for name, text in self.heads.items())
        yield "Decoding", f"{self.search}, with {f'an LM ({self.lm})' if self.lm else 'no LM'}"
        if self.trained_on is None:
            yield "Data", "The file does not record what it was trained on."
        else:
            counts = f"{self.trained_on:,} utterances, and validated on {self.validated_on:,}"
            yield "Data", f"It was trained on {counts}."
        scores = [str(RecordedScore.parse(score)) for score in self.scores]
        for title, lines in (
            ("Scores", scores or ["None is recorded."]),
            ("Reveals", self.reveals),
        ):
            yield from ((title * (number == 0), line) for number, line in enumerate(lines))


def contents_of(source: Location) -> Contents:
    if not (path := model_path(source)):
        raise SonantError(f"{source} is a Hugging Face model. Name a run folder or a .sonant file.")
    model, header = load_model(path), MODEL_FORMAT.read(path)[0]
    encoder, record, words = model.settings.encoder, model.record, len(_words_in(model))
    return Contents(
        file=str(path),
        bytes=path.stat().st_size,
        format_version=header["version"],
        written_by=f"sonant {header.get('written_by', '')}".strip(),
        network=f"{encoder.kind} {encoder.width} × {encoder.layers}" if encoder.layers else "an LM",
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        heads={name: _describe_head(model, name) for name in model.heads},
        search=model.settings.decode.search.kind,
        lm=str(model.lm) if model.lm else None,
        words=words,
        trained_on=None if record is None else len(record.learned),
        validated_on=None if record is None else len(record.validated),
        scores=[score.dump() for score in record.scores] if record else [],
        reveals=list(_revealed(model, header, words)),
    )


def _describe_head(model: Model, name: str) -> str:
    head, kind = model.head(name), model.settings.heads[name].kind
    if isinstance(head, TextHead):
        return f"{kind}, {len(head.units)} {head.settings.units.kind} units"
    return kind


def _words_in(model: Model) -> set[str]:
    from sonant.lm.ngram import MARKERS

    words = {*(model.lm.words[len(MARKERS) :] if model.lm else ()), *(model.lexicon or ())}
    for name, inventory in model.inventories.items():
        words.update(*(inventory.get(key, ()) for key in ("lexicon", "guessed", "spellings")))
        head = model.head(name)
        if isinstance(head, TextHead) and head.settings.units.kind == "word":
            words.update(symbol.strip() for symbol in head.units.symbols)
    return words


def _revealed(model: Model, header: Document, words: int) -> Iterator[str]:
    if words:
        yield f"It lists {words:,} words, with any names among them, and how common each is."
    if model.lm:
        yield {
            "shared": "Its LM has no run of words that only one training sentence has.",
            "screened": "The transcripts that it was tuned with were taken out of its LM. "
            "Any other text that the LM was made from can be rebuilt from it.",
            "all": "Its LM has every n-gram of the transcripts, from which they can be rebuilt.",
        }.get(
            model.lm.transcript_ngrams,
            "If its LM was made from the transcripts, they can be rebuilt from it. "
            "sonant tune RUN DATA --out NEW.sonant writes a model that does not give them away.",
        )
    if model.neural_lms or any("decoder" in head.dump() for head in model.settings.heads.values()):
        yield "It has a network that predicts text, which may have learned sentences by heart."
    for name, head in model.settings.heads.items():
        if head.learns_groups:
            yield f"Its head '{name}' lists the values of the label that it predicts."
    if header.get("origins"):
        yield "It holds the paths of its data, and the text of its corrections."
    elif without_paths(header["settings"]) != header["settings"]:
        yield "It holds paths from the machine that it was trained on."
    else:
        yield "It holds no audio, no correction's text and no path."
    if model.record and model.record.learned:
        yield "It has hashes of its training audio, which show only whether a given file was used."
