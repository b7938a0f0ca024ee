r"""Reading Praat's TextGrid files, and its backslash trigraphs, such as `\sw` for ə.

praatio is not used for reading. It silently drops the minus sign of a time, the rest of a
short-form tier after a blank line, and whatever a truncated file lacks. See
tests/corpus/annotations/test_libraries.py.
"""

import re
import string
from contextlib import suppress
from pathlib import Path

from sonant.corpus.annotations.tiers import AnnotationDocument, MediaLink, Segment, Tier
from sonant.corpus.utterance import Problem
from sonant.utils.errors import SonantError

# Each entry is the two characters that follow the backslash, and then the symbol that they stand
# for. The only libraries with this table are under the GPL.
_LATIN_AND_PHONETIC = """
    '1ˈ '2ˌ -1˩ -2˨ -3˧ -4˦ -5˥ .fˑ 9-ʢ 9eʕ :fː ?-ʡ ?gʔ ^9ˁ ^?ˀ ^fᶠ ^Gᶭ ^gˠ ^Hʱ ^hʰ ^jʲ ^lˡ
    ^Mᵚ ^mᵐ ^Nᵑ ^nⁿ ^sˢ ^wʷ ^xˣ ^Yᶣ ^yʸ A"Ä a"ä A'Á a'á A;Ą a;ą A^Â a^â A`À a`à abɒ AeÆ aeæ
    AoÅ aoå apʼ asɑ atɐ ayɒ A~Ã a~ã b^ɓ bcʙ C'Ć c'ć C,Ç c,ç C<Č c<č ccɕ ctɔ D-Đ d-đ d.ɖ D<Ď
    d<ď d^ɗ dhð dZʤ dzʣ E"Ë e"ë E'É e'é e-ɘ E;Ę e;ę E<Ě e<ě E^Ê e^ê E`È e`è efɛ erɜ f.ɽ fdƒ
    ffɸ fhɾ FIﬁ FLﬂ G<Ǧ g<ǧ G^ʛ g^ɠ gcɢ gfɣ gsɡ h-ħ h^ɦ hcʜ hjɧ hr˞ hsʊ htɥ I"Ï i"ï I'Í i'í
    i-ɨ I^Î i^î I`Ì i`ì icɪ idɿ irʅ j-ɟ j^ʄ jcʝ kbɞ l-ɬ l.ɭ L/Ł l/ł lcʟ lzɮ l~ɫ mjɱ mlɰ mtɯ
    N'Ń n'ń n.ɳ N<Ň n<ň ncɴ ngŋ njɲ N~Ñ n~ñ O"Ö o"ö O'Ó o'ó o-ɵ O.ʘ O/Ø o/ø O:Ő o:ő O^Ô o^ô
    O`Ò o`ò Oeɶ oeœ O~Õ o~õ r.ɻ R<Ř r<ř rcʀ rhɤ riʁ rlɺ rtɹ S'Ś s'ś S,Ş s,ş s.ʂ S<Š s<š shʃ
    srɚ ssß swə T,Ţ t,ţ t.ʈ T<Ť t<ť ThÞ thþ tSʧ tsʦ U"Ü u"ü U'Ú u'ú u-ʉ U:Ű u:ű U^Û u^û U`Ù
    u`ù UoŮ uoů V^ⱱ vsʋ vtʌ wtʍ Y"Ÿ y"ÿ Y'Ý y'ý ycʏ ytʎ Z!Ż z!ż Z'Ź z'ź z.ʐ Z<Ž z<ž zcʑ zhʒ
    |-ǂ |1ǀ |2ǁ |dꜜ |uꜛ
"""
_GREEK = """
    AlΑ alα BeΒ beβ bfβ cfχ CiΧ ciχ DeΔ deδ EpΕ epε EtΗ etη f2ϕ FiΦ fiφ GaΓ gaγ IoΙ ioι KaΚ
    kaκ LaΛ laλ MuΜ muμ NuΝ nuν o2ϖ OmΩ omω OnΟ onο PiΠ piπ PsΨ psψ RoΡ roρ s2ς SiΣ siσ t2ϑ
    TaΤ taτ TeΘ teθ tfθ UpΥ upυ XiΞ xiξ ZeΖ zeζ
"""
_SIGNS = """
    !d¡ "l“ "p″ "r” 'a' 'p′ +-± --– ->→ -h\u00ad -m− ..⋯ .3∴ .c· /d∕ :-÷ <-← <<« <=⇐ <>↔ <_≤
    =/≠ =3≡ =>⇒ =~≅ >>» >_≥ ?d¿ [f[ ]f] ^#⇑ ^|↑ _#⇓ _u‿ _|↓ a_ª an∧ At∀ bs\\ bu• c/¢ c=⊂ cl♣
    co© cu¤ dd∂ dg° di♦ e=∈ eq⇔ Er∃ eu€ f5❀ he♥ in∫ Lp£ NE↗ ni∩ no¬ NW↖ o+⊕ o_º oc∝ oo∞ or∨
    ox⊗ O|∅ pf☞ re® SE↘ sp♠ SS§ su∑ SW↙ TM™ tm™ Tt⊥ un_ uu∪ Vr√ xx× Y=¥ |f| ||¶ ~~≈
"""
_DIACRITICS = """
    ''\u030b '-\u1dc7 '^\u0301 +v\u031f -'\u1dc4 -/\u0336 -^\u0304 -`\u1dc6 -v\u0320
    .v\u0323 //\u0338 0^\u030a 0v\u0325 3v\u0339 :^\u0308 :v\u0324 ^^\u0302 `-\u1dc5
    `^\u0300 ``\u030f cn\u031a cv\u031c Dv\u033b fr\u1dc9 LI\u035c li\u0361 mv\u033c
    N^\u0306 Nv\u032a nv\u032f rf\u1dc8 T(\u0318 T)\u0319 T^\u031d Tv\u031e Uv\u033a
    v^\u030c vv\u032c wv\u032b x^\u033d |v\u0329 ~/\u0334 ~<\u0334 ~^\u0303 ~v\u0330
"""
_HEBREW = """
    9+\u05e2 ?+\u05d0 B+\u05d1 C%\u05e5 C+\u05e6 cE\u05b5 D+\u05d3 dq\u05bc G+\u05d2
    H+\u05d4 hI\u05b4 hO\u05b9 J+\u05d9 K%\u05da K+\u05db L+\u05dc M%\u05dd M+\u05de
    N%\u05df N+\u05e0 P%\u05e3 P+\u05e4 pA\u05b7 Q+\u05e7 qA\u05b8 qU\u05bb R+\u05e8
    S+\u05e1 sE\u05b6 sU\ufb35 T+\u05ea V+\u05d5 vO\ufb4b W+\u05e9 X+\u05d7 Y+\u05d8
    Z+\u05d6
"""

_TRIGRAPH_ENTRIES = (_LATIN_AND_PHONETIC + _GREEK + _SIGNS + _DIACRITICS + _HEBREW).split()
# Before a space, a character stands for itself. That is how `%` and `#` escape being style marks.
_PLAIN_ASCII = (string.ascii_letters + string.digits + string.punctuation).replace("\\", "")
TRIGRAPHS = {
    **{f"{character} ": character for character in _PLAIN_ASCII},
    "' ": "’",
    "` ": "‘",
    **{entry[:2]: entry[2:] for entry in _TRIGRAPH_ENTRIES},
}
_TRIGRAPH = re.compile(r"\\([^\\]{2})")
_TOKEN = re.compile(
    r'"((?:[^"]|"")*+)"|![^\n]*|(?<![^\s=])([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)(?!\S)|\n'
)
"""A quoted text (group 1), a comment, a number (group 2) or the end of a line."""

SIGNATURE = r'\s*File type = "ooTextFile'


def decode_trigraphs(text: str) -> str:
    """Replace each trigraph by its symbol. Any other backslash stays."""
    return _TRIGRAPH.sub(lambda match: TRIGRAPHS.get(match[1], match[0]), text)


def escape_trigraphs(text: str) -> str:
    """Protect each backslash that Praat would take for the start of a trigraph."""
    return _TRIGRAPH.sub(
        lambda match: f"\\bs{match[1]}" if match[1] in TRIGRAPHS else match[0], text
    )


class _TextGridLexer:
    """Reads the numbers and quoted texts of a TextGrid in order, skipping all other words."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._matches = _TOKEN.finditer(text)
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._path}:{self._line}"

    def _next_token(self, group: int, what: str) -> str:
        for match in self._matches:
            self._line += match[0].count("\n")
            if match.lastindex == group:
                return match[group]
            if match.lastindex:
                raise SonantError(
                    f"{self.where}: {what} should come before {match[0][:40]!r}. Correct the "
                    "lines above, or save it again from Praat."
                )
        raise SonantError(f"{self.where}: it ends where {what} should come. Copy it again.")

    def text(self) -> str:
        return decode_trigraphs(self._next_token(1, "a quoted text").replace('""', '"'))

    def number(self) -> float:
        return float(self._next_token(2, "a number")[:40])

    def expect_end(self) -> None:
        for match in self._matches:
            self._line += match[0].count("\n")
            if match.lastindex:
                raise SonantError(
                    f"{self.where}: there is more here than the sizes above it allow. "
                    "Correct them, or save it again from Praat."
                )


def read_textgrid(path: Path, text: str) -> list[AnnotationDocument]:
    """Parse a TextGrid in the long or the short form. The long one only adds words to skip."""
    tokens = _TextGridLexer(path, text)
    if not tokens.text().startswith("ooTextFile") or tokens.text() != "TextGrid":
        raise SonantError(
            f"{path}:1: this is not a TextGrid in Praat's long or short form. "
            "In Praat, choose Save as text file."
        )
    tokens.number(), tokens.number()  # Its start and end.
    has_no_tiers = re.search(r'^([^"]*"){4}[^"]*<absent>', text[:300])
    num_tiers = 0 if has_no_tiers else int(tokens.number())
    tiers = [_read_tier(tokens) for _ in range(num_tiers)]
    tokens.expect_end()
    return [AnnotationDocument([MediaLink((path.stem,))], tiers)]


def _read_tier(tokens: _TextGridLexer) -> Tier:
    kind, name = tokens.text(), tokens.text()
    # The Montreal Forced Aligner names a speaker's tiers `NAME - words`.
    speaker = name.rpartition(" - ")[0]
    tier = Tier(name, participant=speaker)
    tokens.number(), tokens.number()  # Its start and end.
    for _ in range(int(tokens.number())):
        if kind == "IntervalTier":
            start, end, label = tokens.number(), tokens.number(), " ".join(tokens.text().split())
            tier.segments.append(Segment(start, end, label, tokens.where, speaker))
        else:
            tokens.number(), tokens.text()
            reason = "it is a point, which has no length."
            tier.problems.append(Problem("", tokens.where, reason, kind="skipped"))
    return tier


def is_binary_textgrid(path: Path) -> bool:
    """Return whether a file is in Praat's binary format, which cannot be read here."""
    with suppress(OSError), path.open("rb") as file:  # Reading it as text reports the error.
        return file.read(12) == b"ooBinaryFile"
    return False
