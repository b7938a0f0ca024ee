import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from sonant.corpus.annotations.readers import read_annotations
from sonant.recognition.output.formats import OUTPUT_FORMATS, FormatOptions, make_subtitle_cues
from sonant.recognition.transcript import Transcript, Word
from tests.helpers import utterance


def timed(texts, pauses=(0.1,)):
    words, time = [], 0.5
    for text, pause in zip(texts, itertools.cycle(pauses)):
        words.append(Word(text, round(time, 3), round(time + 0.3, 3), 0.9))
        time += 0.3 + pause
    return Transcript(tuple(words), round(time, 3))


def read_back(tmp_path, kind, results):
    path = tmp_path / f"a{OUTPUT_FORMATS[kind].suffix}"
    path.write_text(
        OUTPUT_FORMATS[kind].render(results, FormatOptions(folder=tmp_path)), encoding="utf-8"
    )
    [annotation] = read_annotations(path, None)
    assert not annotation.problems
    return {tier.name: [seg for seg in tier.segments if seg.text] for tier in annotation.tiers}


@given(
    st.lists(st.text("ab.门", min_size=1, max_size=60), max_size=60),
    st.lists(st.sampled_from([0, 0.05, 0.4, 3]), min_size=1),
)
def test_cues_are_short_in_order_and_lose_nothing(texts, pauses):
    transcript = timed(texts, pauses)
    cues = make_subtitle_cues(transcript.words, transcript.duration)
    assert "".join("".join(cue.text.split()) for cue in cues) == "".join(texts)
    times = [0, *(time for cue in cues for time in (cue.start, cue.end)), transcript.duration]
    assert times == sorted(times)
    for cue in cues:
        lines = cue.text.split("\n")
        assert (len(lines) <= 2, max(map(cell_len, lines)) <= 42) == (True, True)
        assert cue.end - cue.start <= 7.31


def test_cues_break_at_the_ends_of_sentences():
    first, second = (
        "The gate was left open all night.",
        "Nobody in the village knew who had been there, or why.",
    )
    transcript = timed(f"{first} {second}".split())
    cues = make_subtitle_cues(transcript.words, transcript.duration)
    assert [" ".join(cue.text.split()) for cue in cues] == [first, second]


@pytest.mark.parametrize("kind", ["srt", "vtt", "textgrid", "elan"])
def test_text_stays_text(tmp_path, kind):
    texts = ["<i>a</i>", "-->", '"b""', "&amp;", "{\\an8}", "门]]>", "c\x1b"]
    [segments] = read_back(tmp_path, kind, [(utterance("a"), timed(texts))]).values()
    text = " ".join(segment.text for segment in segments).replace("\u2060", "")
    assert text == " ".join(texts).replace("\x1b", "")


@pytest.mark.parametrize("kind", ["textgrid", "elan"])
def test_segments_of_a_recording_share_its_clock_with_a_tier_for_each_speaker(tmp_path, kind):
    results = []
    for speaker, offset in (("s1", 4000), ("s2", 10), ("s1", 0)):
        utt = utterance("a", speaker=speaker)
        results.append((replace(utt, audio=replace(utt.audio, offset=offset)), timed(["go"])))
    tiers = read_back(tmp_path, kind, results)
    starts = {name: [seg.start for seg in tier] for name, tier in tiers.items()}
    assert starts == {"s1 - words": [0.5, 4000.5], "s2 - words": [10.5]}
    assert "01:06:40,500 --> 01:06:40,900" in OUTPUT_FORMATS["srt"].render(results, FormatOptions())
    ctm = OUTPUT_FORMATS["ctm"].render(results, FormatOptions())
    assert ctm.startswith("a A 4000.500 0.300 go 0.90\n")
