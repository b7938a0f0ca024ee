"""The `data` commands: `check`, `export`, `get`, `synth`, `lexicon` and `augment`.

`data label` is in `cli/transcribe`, because it shares the code that runs a model over a corpus.
"""

import json
import os
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from sonant.cli import options
from sonant.utils import console
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_write, require_new_path, staged_file

if TYPE_CHECKING:
    from sonant.audio.effects import Effect
    from sonant.corpus.tools.check import CheckReport
    from sonant.corpus.utterance import Problem
    from sonant.evaluation.label_errors import SuspectTranscript

_MAX_LOCATIONS = 5
"""How many locations `data check` prints for each kind of problem."""
_MAX_LISTED = 20
"""How many rare letters and suspect transcripts it prints."""
_MAX_LETTERS = 200
"""How many letters it prints in one paragraph."""


def synth(
    phrases: Path,
    /,
    *,
    out: Path,
    voices: Annotated[tuple[str, ...], Parameter(name="--voice")] = (),
    takes: int = 1,
    test_share: float = 0.1,
    encoding: options.Encoding = None,
) -> None:
    """Synthesise a corpus from your own phrases with text-to-speech. This needs the synth extra.

    Args:
        phrases: A text file with one phrase on each line.
        out: A new folder for the corpus.
        voices: The name or .onnx file of a Piper voice. Default: two English voices.
        takes: How many times each phrase is spoken. The voices take turns. Default: 1.
        test_share: The fraction of the phrases to hold out as a test set. Default: 0.1.
    """
    from sonant.corpus.tools.synthesize import DEFAULT_VOICES, read_phrases, synthesize_corpus

    sentences = read_phrases(phrases, encoding)
    synthesize_corpus(sentences, out, voices or DEFAULT_VOICES, takes, test_share)
    print(out)


def export(
    data: str,
    /,
    *,
    out: Path,
    format: Literal["jsonl", "kaldi", "lst", "csv", "tar"] = "jsonl",
    plugins: options.Plugins = (),
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Convert a corpus to another format, with measured durations and the text as written.

    Args:
        data: A corpus in any supported format. DATA:split picks a split.
        out: A new file, or a new folder for the kaldi and tar formats.
        format: The format to write. Default: jsonl, which is a NeMo manifest.
    """
    from sonant.corpus.reader import read_corpus
    from sonant.corpus.tools.export import export_corpus
    from sonant.utils.plugins import load_plugins

    load_plugins(plugins)
    count = export_corpus(read_corpus(data, None, reading.to_reading()), format, out)
    log.info("Wrote %s utterances.", f"{count:,}")
    print(out)


def get(
    name: str,
    /,
    *,
    out: Path | None = None,
    parts: Annotated[tuple[str, ...], Parameter(name="--part")] = (),
    mirror: str | None = None,
) -> None:
    """Download a public corpus. Run the command again to resume an interrupted download.

    Args:
        name: The corpus to download: an4, fsdd, mini-librispeech or librispeech.
        out: A new folder for the corpus. Default: data/NAME.
        parts: A part of the corpus, such as train-clean-360. For LibriSpeech, the default is the
            100-hour set, dev-clean and test-clean.
        mirror: The URL of a mirror that holds the same archives.
    """
    from sonant.corpus.tools.download import download_corpus

    out = out or Path("data", name)
    download_corpus(name, out, parts, mirror)
    print(out)


def lexicon(
    sources: options.TextPaths,
    /,
    *,
    language: str,
    out: Path | None = None,
    reading: options.ReadingOptions = options.DEFAULT_READING,
    text: options.TextOptions = options.DEFAULT_TEXT,
) -> None:
    """Write a pronunciation lexicon for a text, by G2P with espeak-ng. Needs the phones extra.

    Args:
        sources: Text files, which may be compressed, or corpora, whose training split is used.
        language: espeak-ng's code for the language, such as en-us, de or ta.
        out: A new file for the lexicon. Default: standard output.
    """
    from sonant.corpus.inputs import normalize_sentences, read_sentences
    from sonant.text.characters import UNSPACED_CHARACTER
    from sonant.text.g2p import EspeakG2P

    if out:
        require_new_path(out)
    g2p = EspeakG2P(language)
    lines = read_sentences(sources, "train", reading.to_reading())
    sentences = normalize_sentences(lines, text.to_settings(reading.encoding))
    words = sorted({word for sentence in sentences for word in sentence})
    entries = dict(zip(words, g2p.pronounce(words), strict=True))
    content = "".join(f"{word}\t{phones}\n" for word, phones in entries.items() if phones)
    if not content:
        raise SonantError(f"espeak-ng can say no word of the text in '{language}'. Check both.")
    silent = [word for word in words if not entries[word]]
    console.warn_of_items("Words that espeak-ng cannot say", silent)
    if UNSPACED_CHARACTER.search(content):
        log.warning("Each character was pronounced alone, which suits Chinese but few others.")
    if out:
        with staged_file(out) as partial:
            atomic_write(partial, content)
        log.info("Wrote %s words.", f"{len(words) - len(silent):,}")
    print(out or content.rstrip("\n"))


def augment(
    data: str,
    /,
    *,
    out: Path,
    effects: Annotated[tuple[str, ...], Parameter(name="--effect")] = (),
    config: Path | None = None,
    overrides: options.Overrides = (),
    count: int = 3,
    seed: int = 0,
    plugins: options.Plugins = (),
    reading: options.ReadingOptions = options.DEFAULT_READING,
) -> None:
    """Write examples of the audio augmentations (sound effects), so that you can listen to them.

    Args:
        data: A recording or a corpus.
        out: A new folder for the examples.
        effects: The name of an effect. By default, the effects come from --config or --set; without
            those, every effect but background is used.
        config: A recipe file to take the effects from.
        count: The number of utterances to augment. Default: 3.
        seed: The random seed for the effects.
    """
    from sonant.corpus.inputs import list_inputs
    from sonant.corpus.tools.preview_effects import write_effect_previews
    from sonant.corpus.utterance import log_problems
    from sonant.utils.plugins import load_plugins

    if count < 1:
        raise SonantError("--count must be at least 1.")
    load_plugins(plugins)
    selected = _select_effects(effects, config, overrides)
    utterances, problems = list_inputs([data], reading.to_reading())
    log_problems(problems, "Entries left out")
    log.info("Wrote %d files.", write_effect_previews(utterances, selected, out, count, seed))
    print(out)


def _select_effects(
    names: tuple[str, ...], config: Path | None, overrides: tuple[str, ...]
) -> dict[str, "Effect"]:
    """Build the effects that `--effect`, `--config` and `--set` ask for, keyed by name."""
    from sonant.audio.effects import Effect
    from sonant.training.config.loader import RecipeBuilder
    from sonant.training.config.schema import TaskDefaults

    builder = RecipeBuilder()
    if config:
        builder.add_file(config)
    for override in overrides:
        if override and not override.startswith("augment."):
            raise SonantError(f"--set {override}: only the keys under augment matter here.")
    if not (names or config or overrides):
        kinds = {name: cls for name, cls in Effect.kinds.items() if issubclass(cls, Effect)}
        names = tuple(name for name, cls in kinds.items() if "source" not in cls.model_fields)
    for name in names:
        builder.set(("augment", name), {}, "--effect")
    builder.apply_overrides(overrides)
    with builder.locating_errors():
        augmentations = TaskDefaults.parse({"augment": builder.document.get("augment", {})}).augment
    effects = {name: aug for name, aug in augmentations.items() if isinstance(aug, Effect)}
    inaudible = [name for name in augmentations if name not in effects]
    if inaudible:
        log.warning("These change features, and cannot be heard: %s", ", ".join(inaudible))
    if not effects:
        raise SonantError("There is no effect to apply. Name one, such as --effect reverb.")
    return effects


def check(
    *data: str,
    model: str | None = None,
    as_json: options.AsJson = False,
    plugins: options.Plugins = (),
    reading: options.ReadingOptions = options.DEFAULT_READING,
    text: options.TextOptions = options.DEFAULT_TEXT,
) -> None:
    """Print the statistics of a corpus, and list each problem with its location.

    Args:
        data: One or more corpora in any supported format. DATA:split picks a split.
        model: Also use this model to rank the transcripts that are most likely to be wrong.
    """
    from sonant.corpus.reader import read_corpus
    from sonant.corpus.tools.check import check_corpus, infer_corpus_policy
    from sonant.utils.plugins import load_plugins
    from sonant.utils.text_files import track_files_read

    if not data:
        raise SonantError("Name the corpus to check, as in: sonant data check DATA")
    load_plugins(plugins)
    with track_files_read() as files_read:
        text_settings = text.to_settings(reading.encoding)
    recognizer = None
    if model:
        from sonant.evaluation.label_errors import rank_label_errors
        from sonant.recognition.recognizer import load

        text.require_unset()
        recognizer = load(model)
    # List every corpus before decoding any audio, so that an unreadable one is reported at once.
    corpora = [read_corpus(source, None, reading.to_reading()) for source in data]
    if recognizer:
        policy = recognizer.head.spelling.policy
    else:
        policy = infer_corpus_policy(corpora, text_settings)
    # A file that one corpus leaves unread may be the alphabet, or another of the corpora.
    files_read = {*map(os.path.abspath, files_read)}.union(*(c.files_read for c in corpora))
    corpora = [replace(corpus, files_read=frozenset(files_read)) for corpus in corpora]
    records = []
    for corpus in corpora:
        report = check_corpus(corpus, policy)
        suspects = []
        if recognizer:
            suspects = rank_label_errors(recognizer, [utt for utt, _ in report.usable])
        if as_json:
            ranking = {"suspects": [asdict(suspect) for suspect in suspects]} if model else {}
            records.append({"source": corpus.source} | _report_to_json(report) | ranking)
            continue
        lines = [*_format_statistics(report), *_format_problems(report, suspects)]
        if len(corpora) > 1:
            lines.insert(0, f"Corpus: {corpus.source}")
        if corpus is not corpora[-1]:
            lines.append("")
        print(console.escape_control_chars("\n".join(lines)))
    if as_json:
        print(json.dumps(records[0] if len(records) == 1 else _merge_reports(records)))


def _merge_reports(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine the JSON reports of several corpora into their totals and a list of the reports."""
    counts = {key: sum(report[key] for report in reports) for key in ("utterances", "hours")}
    problems = [problem for report in reports for problem in report["problems"]]
    return counts | {"problems": problems, "corpora": reports}


def _report_to_json(report: "CheckReport") -> dict[str, Any]:
    from sonant.corpus.tools.check import DURATION_BINS

    def row(problem: "Problem") -> dict[str, Any]:
        return {key: getattr(problem, key) for key in ("id", "where", "reason", "count")}

    lengths = zip(DURATION_BINS, report.duration_histogram, strict=True)
    kinds = {"error": report.errors, "unread": report.unread, "warning": report.warnings}
    return {
        "format": report.format,
        **report.summary(),
        "entries": report.entry_count,
        "problems": [
            row(problem) | {"kind": kind, "usable": kind == "warning"}
            for kind, problems in kinds.items()
            for problem in problems
        ],
        "skipped": list(map(row, report.skipped)),
        "splits": {split: report.summary(split) for split in report.splits},
        "lengths": [{"from_seconds": start, "utterances": count} for start, count in lengths],
        "alphabet": dict(report.alphabet.most_common()),
        "rare": {letter: report.first_use[letter] for letter in report.rare_letters},
        "dropped": dict(report.dropped.most_common()),
        "spelling": report.spelling,
        "notes": report.notes,
    }


def _format_statistics(report: "CheckReport") -> Iterator[str]:
    """Yield the lines that describe a corpus: its splits, durations, alphabet and spelling."""
    from sonant.corpus.tools.check import DURATION_BINS, format_letter

    def row(name: str, split: str | None) -> list[str]:
        summary = report.summary(split)
        amount = console.format_duration(3600 * summary["hours"])
        return [name, f"{summary['utterances']:,}", amount, f"{summary['speakers']:,}"]

    def paragraph(title: str, items: Sequence[str]) -> str:
        text = "  ".join(items[:_MAX_LETTERS])
        if len(items) > _MAX_LETTERS:
            text += f"  … and {len(items) - _MAX_LETTERS:,} more"
        return f"\n{title}\n" + textwrap.fill(text, 96, initial_indent="  ", subsequent_indent="  ")

    yield f"Format: {report.format}"
    rates = Counter(measured.sample_rate for _, measured in report.usable).most_common()
    names = [f"{rate:,} Hz" if rate else "stored features or text" for rate, _ in rates]
    kinds = [f"{name} ({count:,})" for name, (_, count) in zip(names, rates, strict=True)]
    yield f"Audio:  {', '.join(kinds) or 'none'}"
    labels = sorted({label for utt, _ in report.usable for label in utt.labels})
    if labels:
        yield f"Labels: {', '.join(labels)}"
    rows = [row(split, split) for split in report.splits] + [row("usable", None)]
    yield "\n" + console.format_table([["", "utterances", "audio", "speakers"], *rows])

    yield "\nLengths"
    counts = report.duration_histogram
    for start, end, count in zip(DURATION_BINS, [*DURATION_BINS[1:], None], counts, strict=True):
        if count:
            span = f"{start} to {end} s" if end else f"over {start} s"
            yield f"  {span:>11} {count:>9,}  {'█' * max(round(40 * count / max(counts)), 1)}"
    if report.alphabet:
        letters = [format_letter(letter) for letter in sorted(report.alphabet)]
        yield paragraph(f"Alphabet ({len(letters):,})", letters)
    if report.rare_letters:
        yield "\nRare letters, and where each first appears"
        for letter in report.rare_letters[:_MAX_LISTED]:
            count, where = report.alphabet[letter], report.first_use[letter]
            yield f"  {format_letter(letter)} ×{count}  {where}"
        if len(report.rare_letters) > _MAX_LISTED:
            yield f"  … and {len(report.rare_letters) - _MAX_LISTED:,} more"
    if report.dropped:
        dropped = [f"{format_letter(char)}\xa0×{n:,}" for char, n in report.dropped.most_common()]
        yield paragraph("Dropped from the text (see --punctuation, --tags, --alphabet)", dropped)
    if report.spelling:
        yield "\nSpelling"
        yield from (f"  {decision}" for decision in report.spelling)


def _format_problems(
    report: "CheckReport", suspects: Sequence["SuspectTranscript"]
) -> Iterator[str]:
    """Yield the lines that list the problems of a corpus and account for all of its entries."""
    from sonant.corpus.utterance import count_entries, summarize_problems

    if report.notes:
        yield "\nNotes"
        yield from (f"  {note}" for note in report.notes)
    is_shortened = False
    for title, problems, max_locations in (
        ("Left out on purpose", report.skipped, 1),
        ("Cannot be used", report.errors, _MAX_LOCATIONS),
        ("Files that were not read", report.unread, _MAX_LOCATIONS),
        ("Usable, but worth a look", report.warnings, _MAX_LOCATIONS),
    ):
        if problems:
            yield f"\n{title} ({count_entries(problems):,})"
            lines = list(summarize_problems(problems, max_locations))
            yield from lines
            is_shortened |= any(line.lstrip().startswith("… and") for line in lines)
    closing = ["--json lists every place."] if is_shortened else []
    if report.skipped or report.errors:
        counts = {
            "usable": len(report.usable),
            "left out on purpose": count_entries(report.skipped),
            "unusable": count_entries(report.errors),
        }
        terms = " + ".join(f"{count:,} {state}" for state, count in counts.items() if count)
        closing.insert(0, f"{report.entry_count:,} entries = {terms}.")
    if not (report.errors or report.unread or report.warnings):
        closing.append("No problems found.")
    if closing:
        yield "\n" + " ".join(closing)
    if suspects:
        yield "\nThe transcripts most likely to be wrong"
    for suspect in suspects[:_MAX_LISTED]:
        yield f"  {suspect.score:5.2f}  {suspect.where}: {suspect.id}"
        yield f"         transcript: {suspect.text}\n         recognised: {suspect.heard}"
