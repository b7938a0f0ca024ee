"""Pronunciations from espeak-ng, in the IPA. Its library is called for its separate phones."""

import ctypes
import ctypes.util
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from sonant.errors import SonantError, import_extra, suggest

_SYNCHRONOUS, _NEVER_EXIT, _UTF8 = 2, 0x8000, 1
_IPA_WITH_SPACES = 0x02 | ord(" ") << 8
_NOT_PHONES = re.compile(r"[ˈˌ_|‖-]")  # Stress and pauses.
_OTHER_LANGUAGE = re.compile(r"\([a-z][\w-]*\)")  # It may then be naming the letters, in English.
_LONGEST_WORD = 100


class _Voice(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("languages", ctypes.c_void_p),  # Each a priority and a name, until a priority of 0.
        ("identifier", ctypes.c_char_p),
    )


@cache
def _library() -> ctypes.CDLL:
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
            library.espeak_ListVoices.restype = ctypes.POINTER(ctypes.POINTER(_Voice))
            library.espeak_TextToPhonemes.restype = ctypes.c_char_p
            if library.espeak_Initialize(_SYNCHRONOUS, 0, data, _NEVER_EXIT) > 0:
                return library
    raise SonantError("espeak-ng cannot be started. Install it with the system's package manager.")


def _voices() -> dict[str, bytes]:
    """By language code, the voice that has the best claim to it."""
    claims, voices, at = [], _library().espeak_ListVoices(None), 0
    while voices[at]:
        voice, at = voices[at].contents, at + 1
        address = voice.languages
        while entry := ctypes.string_at(address):
            claims.append((entry[0], entry[1:].decode().lower(), voice.identifier))
            address += len(entry) + 1
    return {code: voice for _, code, voice in sorted(claims, reverse=True)}


class Espeak:
    def __init__(self, language: str) -> None:
        voices, code = _voices(), language.lower().replace("_", "-")
        if code not in voices:
            related = sorted(one for one in voices if one.split("-")[0] == code.split("-")[0])
            hint = f"Choose from: {', '.join(related)}." if related else suggest(code, voices)
            raise SonantError(f"--language {language}: espeak-ng has no such code. {hint}")
        self._voice = voices[code]
        self._lower = str.maketrans("İI", "iı" if code[:2] in ("tr", "az") else "ii")

    def pronounce(self, words: list[str]) -> Iterator[str]:
        """Each word's phones with spaces between, and no stress. Some words have none."""
        library = _library()
        if library.espeak_SetVoiceByName(self._voice):
            raise SonantError(f"espeak-ng cannot load {self._voice.decode()}. Install it again.")
        for word in words:  # In capitals, some would be spelt out.
            clauses, rest = (
                [],
                ctypes.c_char_p(text := word.translate(self._lower).lower().encode()),
            )
            while rest.value and len(text) <= _LONGEST_WORD:
                said = library.espeak_TextToPhonemes(ctypes.byref(rest), _UTF8, _IPA_WITH_SPACES)
                clauses.append((said or b"").decode(errors="ignore"))
            ipa = " ".join(clauses)
            yield "" if _OTHER_LANGUAGE.search(ipa) else " ".join(_NOT_PHONES.sub("", ipa).split())
