"""`data synth`, `data export`, `data get` and `data lexicon`.

`data augment`.

`data check`.
"""

import json
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from sonant.cli.options import (
    DEFAULT_READING,
    DEFAULT_TEXT,
    AsJson,
    Encoding,
    Overrides,
    Plugins,
    ReadingOptions,
    TextOptions,
    TextPaths,
)
from sonant.utils.console import (
    escape_control_chars,
    format_duration,
    format_first_few,
    format_table,
    log,
)
from sonant.utils.errors import SonantError

if TYPE_CHECKING:
    from sonant.audio.effects import Effect
    from sonant.corpus.tools.check import CheckReport
    from sonant.corpus.utterance import Problem
    from sonant.evaluation.label_errors import SuspectTranscript


def synth(
    phrases: Path,
    /,
    *,
    out: Path,
    voices: Annotated[tuple[str, ...], Parameter(name="--voice")] = (),
    takes: int = 1,
    test_share: float = 0.1,
    encoding: Encoding = None,
) -> None:
    """Make a corpus of synthetic speech from your own phrases. Needs the synth extra.

    Args:
        phrases: A text file with one phrase on each line.
        out: A new folder for the corpus.
        voices: A Piper voice's name or .onnx file. By default, two English voices.
        takes: How many times each phrase is spoken, by the voices in turn.
        test_share: The share of the phrases that are kept for testing.
    """
    from sonant.corpus.tools.synthesize import DEFAULT_VOICES, read_phrases, synthesize_corpus

    synthesize_corpus(
        read_phrases(phrases, encoding), out, voices or DEFAULT_VOICES, takes, test_share
    )
    print(out)


def export(
    data: str,
    /,
    *,
    out: Path,
    format: Literal["jsonl", "kaldi", "lst", "csv", "tar"] = "jsonl",
    plugins: Plugins = (),
    reading: ReadingOptions = DEFAULT_READING,
) -> None:
    """Write a corpus in another format, with measured durations and the text as written.

    Args:
        data: A corpus in any supported format. DATA:split picks a split.
        out: A new file, or for kaldi and tar, a new folder.
        format: jsonl (a NeMo manifest) by default.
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
    """Download a public corpus. Run it again to continue.

    Args:
        name: an4, fsdd, mini-librispeech or librispeech.
        out: A new folder. By default, data/NAME.
        parts: Such as train-clean-360. LibriSpeech has its 100-hour set, dev-clean and test-clean
            by default.
        mirror: Another address that holds the same archives.
    """
    from sonant.corpus.tools.download import download_corpus

    download_corpus(name, out := out or Path("data", name), parts, mirror)
    print(out)


def lexicon(
    sources: TextPaths,
    /,
    *,
    language: str,
    out: Path | None = None,
    reading: ReadingOptions = DEFAULT_READING,
    text: TextOptions = DEFAULT_TEXT,
) -> None:
    """Write the pronunciation of each word of a text, with espeak-ng. Needs the phones extra.

    Args:
        sources: Text files, perhaps compressed, or corpora, of which the training split is taken.
        language: espeak-ng's code for it, such as en-us, de or ta.
        out: A new file. By default, standard output.
    """
    from sonant.corpus.inputs import normalize_sentences, read_sentences
    from sonant.text.characters import UNSPACED_SCRIPTS
    from sonant.text.g2p import EspeakG2P
    from sonant.utils.files import atomic_write, require_new_path, staged_file

    if out:
        require_new_path(out)
    espeak, lines = EspeakG2P(language), read_sentences(sources, "train", reading.to_reading())
    sentences = normalize_sentences(lines, text.to_settings(reading.encoding))
    words = sorted({word for sentence in sentences for word in sentence})
    entries = dict(zip(words, espeak.pronounce(words), strict=True))
    if not (content := "".join(f"{word}\t{one}\n" for word, one in entries.items() if one)):
        raise SonantError(f"espeak-ng can say no word of the text in '{language}'. Check both.")
    if silent := [word for word in words if not entries[word]]:
        log.warning(
            "Words that espeak-ng cannot say (%d): %s", len(silent), format_first_few(silent)
        )
    if re.search(f"[{UNSPACED_SCRIPTS}]", content):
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
    overrides: Overrides = (),
    count: int = 3,
    seed: int = 0,
    plugins: Plugins = (),
    reading: ReadingOptions = DEFAULT_READING,
) -> None:
    """Write examples of the sound effects, to listen to.

    Args:
        data: A recording or a corpus.
        out: A new folder.
        effects: An effect's name. By default, those of a recipe or --set, or all but background.
        config: A recipe, whose effects are taken.
        count: How many utterances; 3 by default.
        seed: Seeds the effects' draws.
    """
    from sonant.corpus.inputs import list_inputs
    from sonant.corpus.tools.preview_effects import write_effect_previews
    from sonant.corpus.utterance import log_problems
    from sonant.utils.plugins import load_plugins

    if count < 1:
        raise SonantError("--count must be at least 1.")
    load_plugins(plugins)
    chosen = _select_effects(effects, config, overrides)
    utterances, problems = list_inputs([data], reading.to_reading())
    log_problems(problems, "Entries left out")
    log.info("Wrote %d files.", write_effect_previews(utterances, chosen, out, count, seed))
    print(out)


def _select_effects(
    names: tuple[str, ...], config: Path | None, overrides: tuple[str, ...]
) -> dict[str, "Effect"]:
    from sonant.audio.effects import Effect
    from sonant.training.config.loader import RecipeBuilder
    from sonant.training.config.schema import TaskDefaults

    draft = RecipeBuilder()
    if config:
        draft.add_file(config)
    if stray := next((one for one in overrides if not one.startswith("augment.")), None):
        raise SonantError(f"--set {stray}: only the keys under augment matter here.")
    if not (names or config or overrides):
        kinds = {name: one for name, one in Effect.kinds.items() if issubclass(one, Effect)}
        names = tuple(name for name, one in kinds.items() if "source" not in one.model_fields)
    for name in names:
        draft.set(("augment", name), {}, "--effect")
    draft.apply_overrides(overrides)
    with draft.locating_errors():
        every = TaskDefaults.parse({"augment": draft.document.get("augment", {})}).augment
    chosen = {name: one for name, one in every.items() if isinstance(one, Effect)}
    if silent := [name for name in every if name not in chosen]:
        log.warning("These change features, and cannot be heard: %s", ", ".join(silent))
    if not chosen:
        raise SonantError("There is no effect to apply. Name one, such as --effect reverb.")
    return chosen


_MAX_LOCATIONS = 5
_MAX_LISTED = 20
_MAX_LETTERS = 200


def check(
    *data: str,
    model: str | None = None,
    as_json: AsJson = False,
    plugins: Plugins = (),
    reading: ReadingOptions = DEFAULT_READING,
    text: TextOptions = DEFAULT_TEXT,
) -> None:
    """Describe a corpus, and list each problem with its place.

    Args:
        data: A corpus in any supported format, or several. DATA:split picks a split.
        model: Also rank the transcripts that this model thinks most likely to be wrong.
    """
    from sonant.corpus.reader import read_corpus
    from sonant.corpus.tools.check import check_corpus, infer_corpus_policy
    from sonant.utils.plugins import load_plugins
    from sonant.utils.text_files import track_files_read

    if not data:
        raise SonantError("Name the corpus to check, as in: sonant data check DATA")
    load_plugins(plugins)
    with track_files_read() as files_read:
        given, recognizer = text.to_settings(reading.encoding), None
    if model:
        from sonant.recognition.recognizer import load

        text.require_unset()
        recognizer = load(model)
    # Listing is quick and decoding is slow, so a corpus that cannot be read is refused at once.
    corpora = [read_corpus(source, None, reading.to_reading()) for source in data]
    policy = recognizer.head.spelling.policy if recognizer else infer_corpus_policy(corpora, given)
    # A file that one corpus leaves unread may be the alphabet, or another of the corpora.
    files_read = {*map(os.path.abspath, files_read)}.union(*(x.files_read for x in corpora))
    corpora = [replace(corpus, files_read=frozenset(files_read)) for corpus in corpora]
    reports = []
    for corpus in corpora:
        findings, suspects = check_corpus(corpus, policy), []
        if recognizer:
            from sonant.evaluation.label_errors import rank_label_errors

            suspects = rank_label_errors(
                recognizer, [utterance for utterance, _ in findings.usable]
            )
        ranked = {"suspects": [asdict(suspect) for suspect in suspects]} if model else {}
        if as_json:
            reports.append({"source": corpus.source} | _findings_to_json(findings) | ranked)
        else:
            heading = [f"Corpus: {corpus.source}"] * (len(corpora) > 1)
            lines = [*heading, *_format_statistics(findings), *_format_problems(findings, suspects)]
            print(escape_control_chars("\n".join(lines + [""] * (corpus is not corpora[-1]))))
    if as_json:
        print(json.dumps(reports[0] if len(reports) == 1 else _merge_reports(reports)))


def _merge_reports(reports: list[dict[str, Any]]) -> dict[str, Any]:
    counts = {key: sum(report[key] for report in reports) for key in ("utterances", "hours")}
    problems = [problem for report in reports for problem in report["problems"]]
    return counts | {"problems": problems, "corpora": reports}


def _findings_to_json(findings: "CheckReport") -> dict[str, Any]:
    from sonant.corpus.tools.check import DURATION_BINS

    def row(problem: "Problem") -> dict[str, Any]:
        return {key: getattr(problem, key) for key in ("id", "where", "reason", "count")}

    lengths = zip(DURATION_BINS, findings.duration_histogram, strict=True)
    kinds = {"error": findings.errors, "unread": findings.unread, "warning": findings.warnings}
    return {
        "format": findings.format,
        **findings.summary(),
        "entries": findings.entry_count,
        "problems": [
            row(problem) | {"kind": kind, "usable": kind == "warning"}
            for kind, problems in kinds.items()
            for problem in problems
        ],
        "skipped": list(map(row, findings.skipped)),
        "splits": {split: findings.summary(split) for split in findings.splits},
        "lengths": [{"from_seconds": start, "utterances": count} for start, count in lengths],
        "alphabet": dict(findings.alphabet.most_common()),
        "rare": {letter: findings.first_use[letter] for letter in findings.rare_letters},
        "dropped": dict(findings.dropped.most_common()),
        "spelling": findings.spelling,
        "notes": findings.notes,
    }


def _format_statistics(findings: "CheckReport") -> Iterator[str]:
    from sonant.corpus.tools.check import DURATION_BINS, format_letter

    def row(name: str, split: str | None) -> list[str]:
        one = findings.summary(split)
        amount = format_duration(3600 * one["hours"])
        return [name, f"{one['utterances']:,}", amount, f"{one['speakers']:,}"]

    def paragraph(title: str, items: Sequence[str]) -> str:
        more = [f"… and {len(items) - _MAX_LETTERS:,} more"] * (len(items) > _MAX_LETTERS)
        text = "  ".join([*items[:_MAX_LETTERS], *more])
        return f"\n{title}\n" + textwrap.fill(text, 96, initial_indent="  ", subsequent_indent="  ")

    yield f"Format: {findings.format}"
    rates = Counter(measured.sample_rate for _, measured in findings.usable).most_common()
    kinds = [
        f"{f'{rate:,} Hz' if rate else 'stored features or text'} ({n:,})" for rate, n in rates
    ]
    yield f"Audio:  {', '.join(kinds) or 'none'}"
    if labels := sorted({label for one, _ in findings.usable for label in one.labels}):
        yield f"Labels: {', '.join(labels)}"
    rows = [row(split, split) for split in findings.splits]
    yield "\n" + format_table([["", "utterances", "audio", "speakers"], *rows, row("usable", None)])

    yield "\nLengths"
    counts = findings.duration_histogram
    for start, end, count in zip(DURATION_BINS, [*DURATION_BINS[1:], None], counts, strict=True):
        if count:
            span = f"{start} to {end} s" if end else f"over {start} s"
            yield f"  {span:>11} {count:>9,}  {'█' * max(round(40 * count / max(counts)), 1)}"
    if findings.alphabet:
        letters = [format_letter(letter) for letter in sorted(findings.alphabet)]
        yield paragraph(f"Alphabet ({len(letters):,})", letters)
    if findings.rare_letters:
        yield "\nRare letters, and where each first appears"
        for letter in findings.rare_letters[:_MAX_LISTED]:
            count, where = findings.alphabet[letter], findings.first_use[letter]
            yield f"  {format_letter(letter)} ×{count}  {where}"
        if len(findings.rare_letters) > _MAX_LISTED:
            yield f"  … and {len(findings.rare_letters) - _MAX_LISTED:,} more"
    if findings.dropped:
        dropped = [f"{format_letter(one)}\xa0×{n:,}" for one, n in findings.dropped.most_common()]
        yield paragraph("Dropped from the text (see --punctuation, --tags, --alphabet)", dropped)
    if findings.spelling:
        yield "\nSpelling"
        yield from (f"  {decision}" for decision in findings.spelling)


def _format_problems(
    findings: "CheckReport", suspects: Sequence["SuspectTranscript"]
) -> Iterator[str]:
    from sonant.corpus.utterance import count_entries, summarize_problems

    if findings.notes:
        yield "\nNotes"
        yield from (f"  {note}" for note in findings.notes)
    is_shortened = False
    for title, problems, places_shown in (
        ("Left out on purpose", findings.skipped, 1),
        ("Cannot be used", findings.errors, _MAX_LOCATIONS),
        ("Files that were not read", findings.unread, _MAX_LOCATIONS),
        ("Usable, but worth a look", findings.warnings, _MAX_LOCATIONS),
    ):
        if problems:
            yield f"\n{title} ({count_entries(problems):,})"
            yield from (lines := list(summarize_problems(problems, places_shown)))
            is_shortened |= any(line.lstrip().startswith("… and") for line in lines)
    closing = ["--json lists every place."] * is_shortened
    if findings.skipped or findings.errors:
        counts = {
            "usable": len(findings.usable),
            "left out on purpose": count_entries(findings.skipped),
            "unusable": count_entries(findings.errors),
        }
        terms = " + ".join(f"{count:,} {state}" for state, count in counts.items() if count)
        closing.insert(0, f"{findings.entry_count:,} entries = {terms}.")
    if not (findings.errors or findings.unread or findings.warnings):
        closing.append("No problems found.")
    if closing:
        yield "\n" + " ".join(closing)
    if suspects:
        yield "\nThe transcripts most likely to be wrong"
    for one in suspects[:_MAX_LISTED]:
        yield f"  {one.score:5.2f}  {one.where}: {one.id}"
        yield f"         written: {one.text}\n         heard:   {one.heard}"
