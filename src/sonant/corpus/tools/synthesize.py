"""Making a synthetic corpus from a list of phrases, with Piper's text-to-speech (TTS) voices."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from sonant.audio.io import Audio
from sonant.utils.console import ProgressBar, format_duration, log
from sonant.utils.errors import SonantError, import_extra
from sonant.utils.files import atomic_write, require_empty_dir, staged_dir
from sonant.utils.seeds import derive_rng, derive_seed
from sonant.utils.spreadsheets import write_csv
from sonant.utils.text_files import read_lines

DEFAULT_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium")
MAX_PHRASE_CHARACTERS = 500
_REPOSITORY = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_SAMPLE_RATE = 16_000


def read_phrases(path: Path, encoding: str | None = None) -> list[str]:
    """Read a file with one phrase on each line, and refuse a line that is too long to speak."""
    phrases = []
    for where, line in read_lines(path, encoding):
        if len(line) > MAX_PHRASE_CHARACTERS:
            raise SonantError(
                f"{where}: this line has {len(line):,} characters, and the limit is "
                f"{MAX_PHRASE_CHARACTERS}. Put one sentence on each line."
            )
        phrases.append(line)
    if not phrases:
        raise SonantError(f"{path} is empty. Write one phrase on each line.")
    return phrases


def synthesize_corpus(
    phrases: Sequence[str],
    out: Path,
    voices: Sequence[str] = DEFAULT_VOICES,
    takes: int = 1,
    test_share: float = 0.1,
) -> None:
    """Speak each phrase `takes` times, with the voices in turn and at varied speeds.

    All the takes of a phrase go to the same split, so the test sentences are unseen.
    """
    require_empty_dir(out)
    if takes < 1 or not 0 <= test_share < 1:
        raise SonantError("--takes must be at least 1, and --test-share from 0 to below 1.")
    piper = import_extra("piper", "synth")
    loaded = [(Path(name).name.removesuffix(".onnx"), _load_voice(piper, name)) for name in voices]
    distinct = sorted({phrase.casefold() for phrase in phrases}, key=derive_seed)
    num_test = min(round(test_share * len(distinct)), len(distinct) - 1)
    test_phrases = set(distinct[:num_test])

    jobs = [phrase for phrase in phrases for _ in range(takes)]
    rows, seconds = [], 0.0
    with staged_dir(out) as staging, ProgressBar("Speaking") as progress:
        for index, phrase in enumerate(jobs):
            speaker, voice = loaded[index % len(loaded)]
            rng = derive_rng("synthesis", index)
            num_speakers = voice.config.num_speakers
            speaker_id = int(rng.integers(num_speakers)) if num_speakers > 1 else None
            length_scale = rng.uniform(0.85, 1.15)
            config = piper.SynthesisConfig(speaker_id, length_scale=length_scale, volume=0.8)
            chunks = [chunk.audio_float_array for chunk in voice.synthesize(phrase, config)]
            if not chunks or not any(map(str.isalnum, phrase)):
                log.warning("Left out, because there is nothing to say in it: %s", phrase)
                continue
            audio = Audio(np.concatenate(chunks), voice.config.sample_rate)
            name = f"audio/{index:06}.flac"
            atomic_write(staging / name, Audio(audio.resample(_SAMPLE_RATE), _SAMPLE_RATE).encode())
            split = "test" if phrase.casefold() in test_phrases else "train"
            speaker += "" if speaker_id is None else f"-{speaker_id}"
            row = {"file_name": name, "text": phrase, "speaker": speaker, "split": split}
            rows.append(row | {"origin": "synthetic"})
            seconds += audio.seconds
            progress.update((index + 1) / len(jobs))
        if not rows:
            raise SonantError("None of the phrases has anything to say in it. Write some words.")
        write_csv(staging / "metadata.csv", rows)
    log.info("Wrote %d synthetic utterances (%s) to %s", len(rows), format_duration(seconds), out)


def _load_voice(piper: Any, voice: str) -> Any:
    path = voice if voice.endswith(".onnx") else _download_voice(voice)
    try:
        return piper.PiperVoice.load(path)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise SonantError(
            f"Cannot load the voice {voice} ({error}). It needs its .onnx and .onnx.json files."
        ) from None


def _download_voice(voice: str) -> str:
    if not (match := _VOICE_NAME.fullmatch(voice)):
        raise SonantError(
            f"'{voice}' is not a Piper voice. Name one like {DEFAULT_VOICES[0]}, or an .onnx file."
        )
    locale, language, name, quality = match.groups()
    file = f"{language}/{locale}/{name}/{quality}/{voice}.onnx"
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        huggingface_hub.hf_hub_download(_REPOSITORY, f"{file}.json")
        return str(huggingface_hub.hf_hub_download(_REPOSITORY, file))
    except Exception as error:  # They come from the hub's client, and from its HTTP library.
        raise SonantError(
            f"Cannot download the voice {voice} ({type(error).__name__}). Check the connection, "
            f"and its name in the Hugging Face repository {_REPOSITORY}."
        ) from None
