import gzip
import lzma

import kenlm
import numpy as np
import pytest

from sonant.lm import arpa
from sonant.lm.arpa import load_arpa, read_arpa, write_arpa
from sonant.lm.ngram import NgramModel, NgramSettings, train_ngram
from sonant.utils import disk_cache
from sonant.utils.errors import SonantError
from tests.helpers import random_sentences, real_data

VOCABULARY = [f"w{number}é" for number in range(200)]
PLAIN = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.5
-1\t</s>
-0.5\ta\t-0.25
-0.75\tb\t-0.125

\\2-grams:
-0.2\t<s> a\t-0.1
-0.3\ta b
-0.4\tb </s>

\\3-grams:
-0.05\t<s> a b

\\end\\
"""


def assert_agrees_with_kenlm(model, path, sentences):
    oracle = kenlm.Model(str(path))
    for sentence in sentences:
        expected = [score for score, _, _ in oracle.full_scores(" ".join(sentence))]
        assert model.score(sentence) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", [{"order": 2}, {"order": 5}, {"prune": (0, 1, 1)}])
def test_what_is_written_scores_alike_in_kenlm_and_when_read_again(tmp_path, settings):
    text = random_sentences(500, VOCABULARY, longest=9)
    model = train_ngram(text, NgramSettings(**settings)).model
    write_arpa(model, tmp_path / "lm.arpa")
    write_arpa(model, packed := tmp_path / ("lm.gz" if "prune" in settings else "lm.xz"))
    assert b"ngram" not in packed.read_bytes()
    sentences = text[:20] + random_sentences(50, ["new", *VOCABULARY], seed=1, longest=9)
    for loaded in (model, read_arpa(packed)):
        assert_agrees_with_kenlm(loaded, tmp_path / "lm.arpa", sentences)


def test_real_files_score_as_in_kenlm(tmp_path):
    for path in (real_data("formats/arpa/turtle.lm"), real_data("formats/arpa/words200k.arpa.gz")):
        model, content = read_arpa(path), path.read_bytes()
        text = (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
        sentences = [line.split()[1:4] for line in text.split("\\2-grams:")[1].splitlines()]
        sentences = [
            [word for word in words if word in model.words[3:]] for words in sentences[:60]
        ]
        # KenLM wants tabs, and nothing before the counts.
        lines, order = [], 0
        for line in text[text.rindex("\\data\\") :].splitlines():
            order = int(line[1]) if line.endswith("-grams:") else order
            if order and len(parts := line.split()) > order:
                line = "\t".join([parts[0], " ".join(parts[1 : order + 1]), *parts[order + 1 :]])
            lines.append(line + "\n")
        (tmp_path / "strict.arpa").write_text("".join(lines))
        assert_agrees_with_kenlm(model, tmp_path / "strict.arpa", sentences)
    assert len(read_arpa(real_data("an4/etc/an4.lm")).words) > 90


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\t", "  ").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        gzip.compress(PLAIN.encode()),
        lzma.compress(PLAIN.encode()),
        ("This file begins at \\data\\, and has\n\\1-grams:\np_1 wd_1\n" + PLAIN).encode(),
        PLAIN.replace("<unk>", "<UNK>").replace("-0.05", "-5E-2").encode(),
        PLAIN.replace("ngram 2=3", "ngram  2=   70").replace("\n\n", "\n").encode(),
        PLAIN.replace("\\end\\\n", "").encode(),
        PLAIN.replace("-99", "-inf").encode(),
        PLAIN.replace("\\end\\", "\\4-grams:\n\\end\\").encode(),
        PLAIN.replace("-0.3\ta b\n", "-0.3\ta b\n-0.9\ta b\n-1\ta c\n").encode(),
    ],
)
def test_files_as_they_are_found(tmp_path, content):
    (tmp_path / "lm").write_bytes(content)
    model = read_arpa(tmp_path / "lm")
    assert model.score(["a", "b"]) == pytest.approx([-0.2, -0.05, -0.4])
    assert model.score(["b", "z"]) == pytest.approx([-0.5 - 0.75, -0.125 - 2, -1])


def test_an_ngram_whose_context_was_pruned_is_still_found(tmp_path):
    (tmp_path / "lm").write_text(PLAIN.replace("<s> a b", "b a b"))
    assert read_arpa(tmp_path / "lm").score(["b", "a", "b"])[1:3] == pytest.approx([-0.625, -0.05])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("open the gate\n", "not an ARPA"),
        ("", "not an ARPA"),
        ("mmap lm format version 5\n" + "\0\1" * 40, "KenLM's binaries cannot be read"),
        (PLAIN[: PLAIN.index("-0.4")], "cut short"),
        (PLAIN.replace("-0.3\ta b", "-0.3\ta"), "lm:15: .* is not a 2-gram"),
        (PLAIN.replace("-0.3", "nan"), "lm:15"),
        (PLAIN.replace("\\3-grams", "\\99-grams"), "lm:18: the sections must rise"),
    ],
)
def test_a_bad_file_is_blamed_by_line(tmp_path, content, message):
    (tmp_path / "lm").write_text(content)
    with pytest.raises(SonantError, match=message):
        read_arpa(tmp_path / "lm")


def test_the_cache_is_used_until_the_file_changes_or_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(arpa, "_MIN_BYTES_TO_CACHE", 0)
    reads = []
    monkeypatch.setattr(arpa, "read_arpa", lambda path, _: reads.append(path) or read_arpa(path))
    (path := tmp_path / "lm").write_text(PLAIN)
    assert [load_arpa(path).score(["a"])[0] for _ in range(2)] == pytest.approx([-0.2] * 2)
    assert len(reads) == 1
    [entry] = disk_cache.cache_dir().iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert (load_arpa(path).score(["a"])[0], len(reads)) == (pytest.approx(-0.2), 2)
    path.write_text(PLAIN.replace("-0.2\t", "-0.75\t"))
    assert load_arpa(path).score(["a"])[0] == -0.75


@pytest.mark.parametrize("name", ["shorter", "children"])
def test_arrays_that_point_astray_never_reach_compiled_code(tmp_path, name):
    (tmp_path / "lm").write_text(PLAIN)
    arrays = read_arpa(tmp_path / "lm").to_arrays()
    arrays[name][3] = np.iinfo(np.int32).max
    with pytest.raises(ValueError, match="damaged"):
        NgramModel.from_arrays(arrays)
