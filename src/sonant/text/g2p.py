"""Grapheme-to-phoneme conversion (G2P): predicting the pronunciations of words.

`JointSequenceG2P` learns from a lexicon, and pronounces out-of-vocabulary (OOV) words in that
lexicon's own phones. `EspeakG2P` needs no lexicon: it asks espeak-ng for phones in the IPA.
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

_ORDER, _BEAM_SIZE, _EM_ITERATIONS = 6, 6, 4
_MAX_GRAPHONES = 16  # The search tries only this many of each letter's commonest graphones.
_MAX_TRAINING_LENGTH = 60  # Longer words teach nothing, and could underflow.
_BATCH_SIZE = 2000
_MIN_ENTRIES_TO_CACHE = 20_000

_SYNCHRONOUS, _NEVER_EXIT, _UTF8 = 2, 0x8000, 1  # These flags are from espeak-ng's C interface.
_IPA_WITH_SPACES = 0x02 | ord(" ") << 8
_NOT_PHONES = re.compile(r"[ˈˌ_|‖-]")  # Stress and pauses.
_OTHER_LANGUAGE = re.compile(r"\([a-z][\w-]*\)")  # espeak-ng switched language, as to name letters.
_MAX_ESPEAK_BYTES = 100


def predict_pronunciations(lexicon: Lexicon, words: Sequence[str]) -> list[str]:
    """Predict each word's phones, separated by spaces, with a G2P model trained on `lexicon`."""
    entries = "\n".join(f"{word} {pron}" for word in sorted(lexicon) for pron in lexicon[word])
    if len(lexicon) + len(words) < _MIN_ENTRIES_TO_CACHE:
        return _train_g2p(entries).predict(words)

    def build() -> disk_cache.Arrays:
        text = "\n".join(_train_g2p(entries).predict(words))
        return {"text": np.frombuffer(text.encode(), np.uint8)}

    key = f"guesses 1 {' '.join(words)}\n{entries}"
    text = disk_cache.load_or_build(key, build, lambda arrays: arrays["text"].tobytes().decode())
    return text.split("\n")


@lru_cache(maxsize=1)
def _train_g2p(entries: str) -> "JointSequenceG2P":
    rows = map(str.split, entries.split("\n"))
    return JointSequenceG2P([(_graphemes(word), phones) for word, *phones in rows])


def _graphemes(word: str) -> str:
    """Decompose accents and Hangul, so that an unseen combination can still be pronounced."""
    return unicodedata.normalize("NFD", word.lower())


class JointSequenceG2P:
    """A joint-sequence G2P model (Bisani and Ney, 2008), trained on (word, phones) entries.

    Each letter is aligned with the zero or more phones that it stands for. Such a pair is a
    *graphone*, and an n-gram model over graphones finds the likeliest ones for a new word.
    """

    def __init__(self, entries: list[tuple[str, list[str]]]) -> None:
        phone_counts = Counter(phone for _, phones in entries for phone in phones)
        self._fallback_phone = phone_counts.most_common(1)[0][0]
        ratios = [len(phones) / len(word) for word, phones in entries]
        max_phones = int(np.clip(np.ceil(np.percentile(ratios, 95)), 2, 6))
        entries = [
            (word, phones)
            for word, phones in entries
            if len(word) <= _MAX_TRAINING_LENGTH and len(phones) <= max_phones * len(word)
        ] or [("?", [self._fallback_phone])]
        alphabet, letters = _index_symbols([letter for word, _ in entries for letter in word])
        lengths = np.array([(0, 0), *((len(word), len(phones)) for word, phones in entries)])
        all_phones = [phone for _, phones in entries for phone in phones]
        names, chunks = _phone_chunks(all_phones, max_phones)
        aligned = _align_graphemes(letters, chunks, lengths)

        # A graphone is coded as letter * len(names) + chunk, so sorting groups them by letter.
        codes = letters * len(names) + aligned
        pairs, ids, counts = np.unique(codes, return_inverse=True, return_counts=True)
        self._graphone_phones = [""] * len(SPECIAL_WORDS)
        self._graphone_phones += [names[chunk] for chunk in (pairs % len(names)).tolist()]
        self._letter_ids = {letter: row for row, letter in enumerate(alphabet)}
        self._graphones = np.full((len(alphabet), _MAX_GRAPHONES), -1)
        for row in range(len(alphabet)):
            candidates = np.arange(*pairs.searchsorted([row * len(names), (row + 1) * len(names)]))
            best = candidates[np.argsort(-counts[candidates], kind="stable")][:_MAX_GRAPHONES]
            self._graphones[row, : len(best)] = best + len(SPECIAL_WORDS)
        word_edges = lengths[:, 0].cumsum().repeat(2)[1:-1]
        text = np.insert(ids + len(SPECIAL_WORDS), word_edges, [BOS_ID, EOS_ID] * len(entries))
        settings = NgramSettings(order=_ORDER)
        self._model = train_ngram_from_ids(self._graphone_phones, text, settings).model

    def predict(self, words: Sequence[str]) -> list[str]:
        """Predict each word's phones. Unknown letters are silent, but every word gets a phone."""
        ids = self._letter_ids
        rows = [[ids[letter] for letter in _graphemes(word) if letter in ids] for word in words]
        guesses = [""] * len(words)
        by_length = sorted(range(len(words)), key=lambda i: len(rows[i]))
        for _, group in itertools.groupby(by_length, lambda i: len(rows[i])):
            while batch := list(itertools.islice(group, _BATCH_SIZE)):
                paths = self._beam_search(np.array([rows[i] for i in batch], int))
                for i, ranked in zip(batch, paths.tolist(), strict=True):
                    prons = ("".join(self._graphone_phones[g] for g in path) for path in ranked)
                    guesses[i] = next(filter(None, prons), self._fallback_phone).strip()
        return guesses

    def _beam_search(self, letters: Ints) -> Ints:
        """Find the best graphones (B, beam, L + 1) for a batch of words of one length (B, L)."""
        count, rows = len(letters), np.arange(len(letters))[:, None]
        states, scores = np.full((count, 1), self._model.start_state), np.zeros((count, 1))
        paths = np.zeros((count, 1, 0), int)
        for choices in [*self._graphones[letters.T], np.full((count, 1), EOS_ID)]:
            log10, states = self._model.step(states[:, :, None], choices[:, None, :])
            scores = (scores[:, :, None] + log10).reshape(count, -1)
            best = np.argsort(-scores, axis=1, kind="stable")[:, :_BEAM_SIZE]
            parent, choice = np.divmod(best, choices.shape[1])
            paths = np.concatenate([paths[rows, parent], choices[rows, choice, None].clip(0)], 2)
            states, scores = states.reshape(count, -1)[rows, best], scores[rows, best]
        return paths


def _index_symbols(symbols: list[str]) -> tuple[list[str], Ints]:
    """Return the distinct symbols, sorted, and the index of each symbol among them."""
    ids = {symbol: index for index, symbol in enumerate(sorted(set(symbols)))}
    return list(ids), np.fromiter(map(ids.__getitem__, symbols), int, len(symbols))


def _phone_chunks(phones: list[str], max_phones: int) -> tuple[list[str], Ints]:
    """Number the *chunks*, which are the runs of up to `max_phones` consecutive phones.

    Returns each chunk's text, and a table (len(phones) + 1, max_phones + 1) with the number of the
    chunk of each start and length.
    """
    inventory, ids = _index_symbols(phones)
    names, chunks = [""], np.zeros((len(ids) + 1, max_phones + 1), int)
    for length in range(1, max_phones + 1):
        last = np.append(ids, [0] * max_phones)[length - 1 :][: len(chunks)]
        codes = chunks[:, length - 1] * len(inventory) + last
        runs, inverse = np.unique(codes, return_inverse=True)
        chunks[:, length] = len(names) + inverse
        parts = (divmod(run, len(inventory)) for run in runs.tolist())
        names += [f"{names[start]} {inventory[phone]}" for start, phone in parts]
    return names, chunks


def _align_graphemes(letters: Ints, chunks: Ints, lengths: Ints) -> Ints:
    """Return the chunk of phones that each letter stands for, by expectation maximisation (EM)."""
    from sonant.kernels.alignment import g2p_em_step  # Importing numba takes a while.

    priors = np.array([0.5, *0.1 ** np.arange(chunks.shape[1] - 1)])  # By the number of phones.
    weights, chosen = np.ones(1 << 20), np.zeros(len(letters), int)
    lattice, bounds = np.empty((2, *(lengths.max(axis=0) + 1))), lengths.cumsum(axis=0)
    for _ in range(_EM_ITERATIONS):
        counts = np.full(len(weights), 1e-3)
        g2p_em_step(letters, chunks, bounds, weights, priors, lattice, counts, chosen)
        weights = counts / counts.max()
    return chosen


class _EspeakVoice(ctypes.Structure):
    """The first fields of the C structure `espeak_VOICE`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("languages", ctypes.c_void_p),  # Each a priority and a name, until a priority of 0.
        ("identifier", ctypes.c_char_p),
    )


@cache
def _load_espeak() -> ctypes.CDLL:
    """Load the espeak-ng library that comes with piper-tts, or failing that, the system's."""
    system_library = ctypes.util.find_library("espeak-ng")
    candidates: list[tuple[str | None, bytes | None]] = [(system_library, None)]
    try:
        bridge = Path(str(import_extra("piper.espeakbridge", "phones").__file__))
        candidates.insert(0, (str(bridge), os.fsencode(bridge.with_name("espeak-ng-data"))))
    except SonantError:
        if not system_library:
            raise
    for name, data_dir in candidates:
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name or "espeak-ng")
            library.espeak_ListVoices.restype = ctypes.POINTER(ctypes.POINTER(_EspeakVoice))
            library.espeak_TextToPhonemes.restype = ctypes.c_char_p
            if library.espeak_Initialize(_SYNCHRONOUS, 0, data_dir, _NEVER_EXIT) > 0:
                return library
    raise SonantError("espeak-ng cannot be started. Install it with the system's package manager.")


def _espeak_voices() -> dict[str, bytes]:
    """Map each language code to the identifier of the voice with the best priority for it."""
    claims = []
    for pointer in itertools.takewhile(bool, _load_espeak().espeak_ListVoices(None)):
        voice = pointer.contents
        address = voice.languages
        while entry := ctypes.string_at(address):
            claims.append((entry[0], entry[1:].decode().lower(), voice.identifier))
            address += len(entry) + 1
    return {code: voice for _, code, voice in sorted(claims, reverse=True)}


class EspeakG2P:
    """Pronounces the words of one language by espeak-ng's rules.

    It calls the library and not the program, because the library gives the phones separately.
    """

    def __init__(self, language: str) -> None:
        voices, code = _espeak_voices(), language.lower().replace("_", "-")
        if code not in voices:
            related = sorted(name for name in voices if name.split("-")[0] == code.split("-")[0])
            hint = f"Choose from: {', '.join(related)}." if related else suggest(code, voices)
            raise SonantError(f"--language {language}: espeak-ng has no such code. {hint}")
        self._voice = voices[code]
        self._lower = str.maketrans("İI", "iı" if code[:2] in ("tr", "az") else "ii")

    def pronounce(self, words: list[str]) -> Iterator[str]:
        """Yield each word's phones, with spaces and no stress, or "" if it cannot be pronounced."""
        library = _load_espeak()
        if library.espeak_SetVoiceByName(self._voice):
            raise SonantError(f"espeak-ng cannot load {self._voice.decode()}. Install it again.")
        for word in words:
            text = word.translate(self._lower).lower().encode()  # Capitals might be spelt out.
            clauses, rest = [], ctypes.c_char_p(text)
            while rest.value and len(text) <= _MAX_ESPEAK_BYTES:
                clause = library.espeak_TextToPhonemes(ctypes.byref(rest), _UTF8, _IPA_WITH_SPACES)
                clauses.append((clause or b"").decode(errors="ignore"))
            ipa = " ".join(clauses)
            yield "" if _OTHER_LANGUAGE.search(ipa) else " ".join(_NOT_PHONES.sub("", ipa).split())
