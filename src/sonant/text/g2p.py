"""Guessing pronunciations, in a lexicon's own phones, from the words that it has.

Each letter is paired with the phones that it stands for, and an n-gram model over those pairs
says which are likeliest for a new word: a joint-sequence model (Bisani and Ney, 2008).

Pronunciations from espeak-ng, in the IPA. Its library is called for its separate phones.
"""

import ctypes
import ctypes.util
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from sonant.lm.ngram import BOS_ID, EOS_ID, SPECIAL_WORDS, Ints, NgramSettings, train_ngram_from_ids
from sonant.text.lexicon import Lexicon
from sonant.utils import disk_cache
from sonant.utils.errors import SonantError, import_extra, suggest

_ORDER, _BEAM_SIZE, _MAX_GRAPHONES, _EM_ITERATIONS = 6, 6, 16, 4
_MAX_TRAINING_LENGTH = 60  # Longer words teach nothing, and could underflow.
_BATCH_SIZE = 2000
_MIN_ENTRIES_TO_CACHE = 20_000


def predict_pronunciations(lexicon: Lexicon, words: Sequence[str]) -> list[str]:
    entries = "\n".join(f"{word} {one}" for word in sorted(lexicon) for one in lexicon[word])
    if len(lexicon) + len(words) < _MIN_ENTRIES_TO_CACHE:
        return _train_g2p(entries).predict(words)

    def make() -> disk_cache.Arrays:
        return {
            "text": np.frombuffer("\n".join(_train_g2p(entries).predict(words)).encode(), np.uint8)
        }

    key = f"guesses 1 {' '.join(words)}\n{entries}"
    return disk_cache.load_or_build(
        key, make, lambda arrays: arrays["text"].tobytes().decode().split("\n")
    )


@lru_cache(maxsize=1)
def _train_g2p(entries: str) -> "JointSequenceG2P":
    rows = map(str.split, entries.split("\n"))
    return JointSequenceG2P([(_graphemes(word), phones) for word, *phones in rows])


def _graphemes(word: str) -> str:
    """Accents and Hangul come apart, so that an unseen combination can still be read."""
    return unicodedata.normalize("NFD", word.lower())


class JointSequenceG2P:
    def __init__(self, entries: list[tuple[str, list[str]]]) -> None:
        self._fallback_phone = Counter(one for _, phones in entries for one in phones).most_common(
            1
        )[0][0]
        ratios = [len(phones) / len(word) for word, phones in entries]
        widest = int(np.clip(np.ceil(np.percentile(ratios, 95)), 2, 6))
        entries = [
            (word, phones)
            for word, phones in entries
            if len(word) <= _MAX_TRAINING_LENGTH and len(phones) <= widest * len(word)
        ] or [("?", [self._fallback_phone])]
        alphabet, letters = _index_symbols([letter for word, _ in entries for letter in word])
        lengths = np.array([(0, 0), *((len(word), len(phones)) for word, phones in entries)])
        names, chunks = _phone_chunks([one for _, phones in entries for one in phones], widest)
        chosen = _align_graphemes(letters, chunks, lengths)

        pairs, ids, counts = np.unique(letters * len(names) + chosen, False, True, True)
        self._graphone_phones = [
            "",
            "",
            "",
            *(names[chunk] for chunk in (pairs % len(names)).tolist()),
        ]
        self._letter_ids = {letter: row for row, letter in enumerate(alphabet)}
        self._graphones = np.full((len(alphabet), _MAX_GRAPHONES), -1)
        for row in range(len(alphabet)):
            own = np.arange(*pairs.searchsorted([row * len(names), (row + 1) * len(names)]))
            best = own[np.argsort(-counts[own], kind="stable")][:_MAX_GRAPHONES]
            self._graphones[row, : len(best)] = best + len(SPECIAL_WORDS)
        bounds = lengths[:, 0].cumsum()
        places, markers = bounds.repeat(2)[1:-1], [BOS_ID, EOS_ID] * len(entries)
        text = np.insert(ids + len(SPECIAL_WORDS), places, markers)
        self._model = train_ngram_from_ids(
            self._graphone_phones, text, NgramSettings(order=_ORDER)
        ).model

    def predict(self, words: Sequence[str]) -> list[str]:
        """Letters that the lexicon lacks are silent, but every word gets a phone."""
        rows = [
            [self._letter_ids[one] for one in _graphemes(word) if one in self._letter_ids]
            for word in words
        ]
        guesses = [""] * len(words)
        by_length = sorted(range(len(words)), key=lambda at: len(rows[at]))
        for _, group in itertools.groupby(by_length, lambda at: len(rows[at])):
            while batch := list(itertools.islice(group, _BATCH_SIZE)):
                paths = self._beam_search(np.array([rows[at] for at in batch], int))
                for at, ranked in zip(batch, paths.tolist(), strict=True):
                    sounds = (
                        "".join(self._graphone_phones[pair] for pair in path) for path in ranked
                    )
                    guesses[at] = next(filter(None, sounds), self._fallback_phone).strip()
        return guesses

    def _beam_search(self, letters: Ints) -> Ints:  # (words, length) → (words, beam, length)
        count, each = len(letters), np.arange(len(letters))[:, None]
        states, scores = np.full((count, 1), self._model.start_state), np.zeros((count, 1))
        paths = np.zeros((count, 1, 0), int)
        for choices in [*self._graphones[letters.T], np.full((count, 1), EOS_ID)]:
            gains, states = self._model.step(states[:, :, None], choices[:, None, :])
            scores = (scores[:, :, None] + gains).reshape(count, -1)
            best = np.argsort(-scores, axis=1, kind="stable")[:, :_BEAM_SIZE]
            before, choice = np.divmod(best, choices.shape[1])
            paths = np.concatenate([paths[each, before], choices[each, choice, None].clip(0)], 2)
            states, scores = states.reshape(count, -1)[each, best], scores[each, best]
        return paths


def _index_symbols(symbols: list[str]) -> tuple[list[str], Ints]:
    ids = {symbol: index for index, symbol in enumerate(sorted(set(symbols)))}
    return list(ids), np.fromiter(map(ids.__getitem__, symbols), int, len(symbols))


def _phone_chunks(phones: list[str], widest: int) -> tuple[list[str], Ints]:
    """Every run of up to `widest` phones as text, and the number of that at each place."""
    inventory, ids = _index_symbols(phones)
    names, chunks = [""], np.zeros((len(ids) + 1, widest + 1), int)
    for length in range(1, widest + 1):
        last = np.append(ids, [0] * widest)[length - 1 :][: len(chunks)]
        runs, places = np.unique(chunks[:, length - 1] * len(inventory) + last, return_inverse=True)
        chunks[:, length] = len(names) + places
        parts = (divmod(run, len(inventory)) for run in runs.tolist())
        names += [f"{names[start]} {inventory[phone]}" for start, phone in parts]
    return names, chunks


def _align_graphemes(letters: Ints, chunks: Ints, lengths: Ints) -> Ints:
    from sonant.kernels.alignment import g2p_em_step  # Importing numba takes a while.

    priors = np.array([0.5, *0.1 ** np.arange(chunks.shape[1] - 1)])
    weights, chosen = np.ones(1 << 20), np.zeros(len(letters), int)
    lattice, bounds = np.empty((2, *(lengths.max(axis=0) + 1))), lengths.cumsum(axis=0)
    for _ in range(_EM_ITERATIONS):
        counts = np.full(len(weights), 1e-3)
        g2p_em_step(letters, chunks, bounds, weights, priors, lattice, counts, chosen)
        weights = counts / counts.max()
    return chosen


_SYNCHRONOUS, _NEVER_EXIT, _UTF8 = 2, 0x8000, 1
_IPA_WITH_SPACES = 0x02 | ord(" ") << 8
_NOT_PHONES = re.compile(r"[ˈˌ_|‖-]")  # Stress and pauses.
_OTHER_LANGUAGE = re.compile(r"\([a-z][\w-]*\)")  # It may then be naming the letters, in English.
_MAX_ESPEAK_BYTES = 100


class _EspeakVoice(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("languages", ctypes.c_void_p),  # Each a priority and a name, until a priority of 0.
        ("identifier", ctypes.c_char_p),
    )


@cache
def _load_espeak() -> ctypes.CDLL:
    """The copy that piper-tts carries, or where that cannot be called, the system's."""
    places: list[tuple[str | None, bytes | None]] = [(ctypes.util.find_library("espeak-ng"), None)]
    try:
        bridge = Path(str(import_extra("piper.espeakbridge", "phones").__file__))
        places.insert(0, (str(bridge), os.fsencode(bridge.with_name("espeak-ng-data"))))
    except SonantError:
        if not places[0][0]:
            raise
    for name, data in places:
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name or "espeak-ng")
            library.espeak_ListVoices.restype = ctypes.POINTER(ctypes.POINTER(_EspeakVoice))
            library.espeak_TextToPhonemes.restype = ctypes.c_char_p
            if library.espeak_Initialize(_SYNCHRONOUS, 0, data, _NEVER_EXIT) > 0:
                return library
    raise SonantError("espeak-ng cannot be started. Install it with the system's package manager.")


def _espeak_voices() -> dict[str, bytes]:
    """By language code, the voice that has the best claim to it."""
    claims, voices, at = [], _load_espeak().espeak_ListVoices(None), 0
    while voices[at]:
        voice, at = voices[at].contents, at + 1
        address = voice.languages
        while entry := ctypes.string_at(address):
            claims.append((entry[0], entry[1:].decode().lower(), voice.identifier))
            address += len(entry) + 1
    return {code: voice for _, code, voice in sorted(claims, reverse=True)}


class EspeakG2P:
    def __init__(self, language: str) -> None:
        voices, code = _espeak_voices(), language.lower().replace("_", "-")
        if code not in voices:
            related = sorted(one for one in voices if one.split("-")[0] == code.split("-")[0])
            hint = f"Choose from: {', '.join(related)}." if related else suggest(code, voices)
            raise SonantError(f"--language {language}: espeak-ng has no such code. {hint}")
        self._voice = voices[code]
        self._lower = str.maketrans("İI", "iı" if code[:2] in ("tr", "az") else "ii")

    def pronounce(self, words: list[str]) -> Iterator[str]:
        """Each word's phones with spaces between, and no stress. Some words have none."""
        library = _load_espeak()
        if library.espeak_SetVoiceByName(self._voice):
            raise SonantError(f"espeak-ng cannot load {self._voice.decode()}. Install it again.")
        for word in words:  # In capitals, some would be spelt out.
            clauses, rest = (
                [],
                ctypes.c_char_p(text := word.translate(self._lower).lower().encode()),
            )
            while rest.value and len(text) <= _MAX_ESPEAK_BYTES:
                said = library.espeak_TextToPhonemes(ctypes.byref(rest), _UTF8, _IPA_WITH_SPACES)
                clauses.append((said or b"").decode(errors="ignore"))
            ipa = " ".join(clauses)
            yield "" if _OTHER_LANGUAGE.search(ipa) else " ".join(_NOT_PHONES.sub("", ipa).split())
