"""Reading and writing n-gram models as ARPA files, including the irregular ones of other tools."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from sonant.kernels import ngram
from sonant.lm.ngram import (
    LOG10_ZERO,
    MAX_ORDER,
    SPECIAL_WORDS,
    Floats,
    Ints,
    NgramLevel,
    NgramModel,
)
from sonant.utils import disk_cache
from sonant.utils.console import log
from sonant.utils.errors import SonantError
from sonant.utils.files import atomic_open
from sonant.utils.text_files import NotTextError, peek_text, read_byte_blocks

_SECTION = re.compile(rb"(?im)^[ \t]*\\(?:(\d{1,9})-grams:|end\\)[ \t]*\n")
_UNIGRAMS = re.compile(rb"(?im)^[ \t]*\\(1)-grams:[ \t]*\n(?=\s*([-+.\d]|\Z))")
_COUNT_LINE = re.compile(rb"(?m)^[ \t]*ngram[ \t]+(\d{1,9})[ \t]*=[ \t]*(\d{1,18})[ \t]*$")
# The probabilities of <unk>, <s> and </s> if the file lacks them. The first is as in KenLM.
_SPECIAL_LOG10 = (-100.0, LOG10_ZERO, 0.0)
_LINES_PER_BLOCK = 200_000
_MIN_BYTES_TO_CACHE = 200_000


def load_arpa(path: Path, encoding: str | None = None) -> NgramModel:
    """Load an ARPA file. A large one is parsed once, and then memory-mapped from the cache."""
    key = _cache_key(path)
    if not key:
        return read_arpa(path, encoding)
    return disk_cache.load_or_build(
        f"{key} {encoding}", lambda: read_arpa(path, encoding).to_arrays(), NgramModel.from_arrays
    )


def _cache_key(path: Path) -> str | None:
    if not path.is_file() or (stat := path.stat()).st_size < _MIN_BYTES_TO_CACHE:
        return None
    return f"arpa 2 {path.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def read_arpa(path: Path, encoding: str | None = None) -> NgramModel:
    """Parse an ARPA file, which may be compressed, without using the cache."""
    parser = _ArpaParser(path)
    try:
        for block in read_byte_blocks(path, encoding):
            parser.feed(block)
            if parser.has_ended:
                break
    except NotTextError:
        if peek_text(path, encoding):  # No encoding would help a binary file, which has no n-grams.
            raise
    return parser.finish()


class _ArpaParser:
    """Parses an ARPA file a block at a time. Compiled code reads the lines of n-grams."""

    def __init__(self, path: Path) -> None:
        self._path, self._line = path, 1
        self._declared_counts: dict[int, int] = {}
        self._raw_words: list[bytes] = []
        self._words = list(SPECIAL_WORDS)
        # The compiled parser looks words up in this hash table, which `_index_words` fills.
        self._hashes, self._table = np.zeros(2, np.int64), np.full(2, -1, np.int32)
        self._rows: list[list[tuple[Ints, Floats]]] = []  # For each order, ids and values.
        self.has_ended = False

    def feed(self, block: bytes) -> None:
        """Parse the next block, which must consist of whole lines."""
        offset = 0
        while offset < len(block) and not self.has_ended:
            if self._rows:
                offset = self._parse_ngrams(block, offset)
                header = _SECTION.match(block, offset)
                if not header and offset < len(block):
                    raise self._syntax_error(block, offset)
            else:  # Anything may come before the unigrams, even a description of the format.
                header = _UNIGRAMS.search(block)
                preamble = block[: header.start()] if header else block
                for order, count in _COUNT_LINE.findall(preamble):
                    self._declared_counts[int(order)] = int(count)
            if not header:
                break
            self._begin_section(int(header[1]) if header[1] else None, block, header.start())
            offset = header.end()
        self._line += block.count(b"\n")

    def _where(self, block: bytes, offset: int) -> str:
        lines_before = block.count(b"\n", 0, offset)
        return f"{self._path}:{self._line + lines_before}"

    def _syntax_error(self, block: bytes, offset: int) -> SonantError:
        line = block[offset : block.index(b"\n", offset)].decode(errors="replace")
        order = len(self._rows)
        return SonantError(
            f"{self._where(block, offset)}: '{line[:60]}' is not a {order}-gram. Write a log "
            f"probability, {order} word{'s' * (order > 1)} and perhaps a back-off, or remove it."
        )

    def _begin_section(self, order: int | None, block: bytes, offset: int) -> None:
        """Start the section of the n-grams of `order`, or end the file if that is `None`."""
        if order is not None and not len(self._rows) < order <= MAX_ORDER:
            raise SonantError(
                f"{self._where(block, offset)}: the sections must rise from order 1 to at most "
                f"{MAX_ORDER}, and this one is for order {order}. Fix the file, or make it again."
            )
        if len(self._rows) == 1:
            self._index_words()
        self.has_ended = order is None
        while len(self._rows) < (order or 0):
            empty = np.zeros((0, len(self._rows) + 1), np.int32), np.zeros((0, 2), np.float32)
            self._rows.append([empty])

    def _parse_ngrams(self, block: bytes, offset: int) -> int:
        """Parse lines of the current section, and return the offset of the first that is not."""
        room, order = block.count(b"\n", offset), len(self._rows)
        ids, spans = np.empty((room, order), np.int32), np.empty((room, 2), np.int64)
        values = np.empty((room, 2), np.float32)
        text = np.frombuffer(block, np.uint8)
        count, end = ngram.parse_arpa_lines(
            text, offset, self._hashes, self._table, ids, spans, values
        )
        self._rows[-1].append((ids[:count], values[:count].clip(LOG10_ZERO - 1, -LOG10_ZERO)))
        if order == 1:
            self._raw_words += [block[first:last] for first, last in spans[:count].tolist()]
        return int(end)

    def _index_words(self) -> None:
        """Give each word an id, once all the unigrams have been read."""
        text = b"\n".join(self._raw_words) + b"\n"
        words = text.decode().split("\n")[:-1]
        known = {marker: index for index, marker in enumerate(SPECIAL_WORDS)}
        words = [word.lower() if word.lower() in SPECIAL_WORDS else word for word in words]
        ids = np.array([known.setdefault(word, len(known)) for word in words if word], np.int32)
        self._words = list(known)
        self._hashes = np.zeros(4 << len(ids).bit_length(), np.int64)
        self._table = np.full(len(self._hashes), -1, np.int32)
        ngram.index_words(np.frombuffer(text, np.uint8), ids, self._hashes, self._table)
        self._rows[0] = [(ids[:, None], np.concatenate([values for _, values in self._rows[0]]))]

    def finish(self) -> NgramModel:
        """Check that the file was whole, and build the model."""
        if not self._raw_words:
            raise SonantError(
                f"{self._path} is not an ARPA language model: it has no \\1-grams: section with "
                "words. KenLM's binaries cannot be read. To make one from text: sonant lm train"
            )
        if not self.has_ended and len(self._rows) == 1:
            self._index_words()
        orders = [tuple(map(np.concatenate, zip(*rows, strict=True))) for rows in self._rows]
        counts = {order: len(ids) for order, (ids, _) in enumerate(orders, start=1)}
        is_short = any(counts.get(order, 0) < n for order, n in self._declared_counts.items())
        if is_short and not self.has_ended:
            raise SonantError(f"{self._path}:{self._line - 1}: it is cut short. Copy it again.")
        if strays := sum(int((ids < 0).any(axis=1).sum()) for ids, _ in orders):
            log.warning("%s: n-grams left out, as a word is no unigram: %d", self._path, strays)
            orders = [(ids[ids.min(1) >= 0], values[ids.min(1) >= 0]) for ids, values in orders]
        while not len(orders[-1][0]):
            orders.pop()
        # Where an n-gram is given twice the first counts, so these serve only if they are needed.
        special_ids = np.arange(len(SPECIAL_WORDS))[:, None]
        orders[0] = _append_ngrams(orders[0], special_ids, _SPECIAL_LOG10)
        return NgramModel.from_levels(self._words, build_levels(orders, len(self._words)))


def _append_ngrams(rows: tuple[Any, ...], ids: Ints, log10: Any) -> tuple[Ints, Floats]:
    values = np.zeros((len(ids), 2), np.float32)
    values[:, 0] = log10
    return np.concatenate([rows[0], ids]), np.concatenate([rows[1], values])


def build_levels(orders: list[tuple[Any, ...]], size: int) -> list[NgramLevel]:
    """Sort each order's n-grams into a level, adding any context that pruning has removed.

    Each item of `orders` has the word ids (N, order), and the log10 probabilities and back-off
    weights (N, 2). `size` is the vocabulary size.
    """
    levels: list[NgramLevel] = []
    keys: list[NDArray[np.int64]] = []
    while len(levels) < len(orders):
        ids, values = orders[len(levels)]
        context, is_missing = np.zeros(len(ids), np.int64), np.zeros(len(ids), bool)
        for known, column in zip(keys, ids.T, strict=False):
            codes = context * size + column
            context = known.searchsorted(codes)
            is_missing |= np.append(known, -1)[context] != codes
        if is_missing.any():
            levels.pop()  # Build the level below again, with the missing contexts.
            keys.pop()
            orders[len(levels)] = _append_ngrams(orders[len(levels)], ids[is_missing, :-1], np.nan)
            continue
        level_keys, first = np.unique(context * size + ids[:, -1], return_index=True)
        keys.append(level_keys)
        levels.append(NgramLevel(context[first], ids[first, -1], *values[first].T))
    return levels


def write_arpa(model: NgramModel, path: Path) -> None:
    """Write an ARPA file, compressed if its name ends in .gz, .xz, .bz2 or .zst."""
    codec = path.suffix[1:] if path.suffix in (".gz", ".xz", ".bz2", ".zst") else None
    with (
        atomic_open(path) as plain,
        xopen(plain, "wb", threads=0, format=codec) if codec else nullcontext(plain) as file,
    ):
        for piece in _format_blocks(model):
            file.write(piece)


def _format_blocks(model: NgramModel) -> Iterator[bytes | memoryview]:
    """Yield the bytes of an ARPA file, a block of lines at a time."""
    tables, spellings = model.tables, [word.encode() for word in model.words]
    letters = np.frombuffer(b"".join(spellings), np.uint8)
    starts = np.cumsum([0, *map(len, spellings)])
    counts = (f"ngram {n}={len(nodes)}\n" for n, nodes in enumerate(model.order_nodes, start=1))
    yield f"\\data\\\n{''.join(counts)}".encode()
    for order, nodes in enumerate(model.order_nodes, start=1):
        yield f"\n\\{order}-grams:\n".encode()
        for first in nodes[::_LINES_PER_BLOCK]:
            part = slice(first, min(first + _LINES_PER_BLOCK, nodes.stop))
            chain: list[Ints] = [np.arange(part.start, part.stop)]
            while len(chain) < order:
                chain.insert(0, model.parents[chain[0]])
            ids = tables.word[np.stack(chain, axis=1)]
            out = np.empty(np.diff(starts)[ids].sum() + (order + 40) * len(ids), np.uint8)
            values = tables.log10[part], tables.backoff[part]
            yield out[: ngram.format_arpa_lines(ids, *values, letters, starts, out)].data
    yield b"\n\\end\\\n"
