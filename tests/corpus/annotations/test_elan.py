"""ELAN files: their time slots, their linked recordings, and several files for one recording."""

import unicodedata
from xml.etree import ElementTree

import pympi
import pytest

from sonant.corpus.annotations.tiers import Segment
from sonant.corpus.annotations.writers import format_elan
from sonant.utils.errors import SonantError
from tests.corpus.annotating import annotation, eaf, element, link, read, texts

HELLO = {"tx": [("hello", 1000, 2000)]}


def placed(corpus, root):
    return [
        (utterance.audio.source.path.relative_to(root).as_posix(), utterance.audio.offset)
        for utterance in corpus.utterances
    ]


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        (3000, ("unaligned",), "no end time"),
        (("unaligned",), 4000, "no start time"),
        (("first",), ("second",), "no start time"),
        (-1, 4000, "start time is '-1'"),
        (3000, "4 s", "end time is '4 s'"),
        ("nan", 4000, "start time is 'nan'"),
        (3000, "9" * 400, "end time is '999"),
        (4000, 3000, "must end after it starts"),
    ],
)
def test_an_odd_time_costs_only_its_own_annotation(tmp_path, start, end, cause):
    rows = [("one", 1000, 2000), ("odd", start, end), ("two", "5000.0", 6000)]
    corpus = read(tmp_path, {"talk.wav": None, "talk.eaf": eaf({"tx": rows})})
    [problem] = corpus.problems
    assert (texts(corpus), problem.text) == (["one", "two"], "odd")
    assert cause in problem.reason
    assert problem.where == f"{tmp_path / 'talk.eaf'}, tier tx, annotation a2"

    other_tier = eaf(HELLO | {"notes": rows})
    corpus = read(tmp_path, {"talk.eaf": other_tier}, tiers="tx")
    assert (corpus.problems, [entry.count for entry in corpus.skipped]) == ([], [3])


def test_unaligned_subdivisions_join_and_a_chain_that_never_ends_is_reported(tmp_path):
    first, second, third, fourth = ((name,) for name in "abcd")
    rows = [("go", 0, first), ("on", first, second), ("now", second, 900)]
    rows += [("lost", 2000, third), ("too", third, fourth)]
    corpus = read(tmp_path, {"talk.wav": None, "talk.eaf": eaf({"tx": rows})})
    assert (texts(corpus), [problem.text for problem in corpus.problems]) == (
        ["go on now"],
        ["lost too"],
    )


def test_references_are_followed_in_their_own_order_and_broken_ones_are_reported(tmp_path):
    def refer(text, parent, previous=None):
        fields = {"ANNOTATION_ID": text, "ANNOTATION_REF": parent, "PREVIOUS_ANNOTATION": previous}
        return annotation("REF_ANNOTATION", text, **fields)

    cells = refer("lo", "a1", "hel") + refer("hel", "a1") + refer("x", "gone") + refer("y", "y")
    child_tier = element("TIER", {"TIER_ID": "mb", "PARENT_REF": "tx"}, cells)
    corpus = read(tmp_path, {"talk.wav": None, "talk.eaf": eaf(HELLO, more=child_tier)}, tiers="mb")
    assert texts(corpus) == ["hel lo"]
    assert [problem.text for problem in corpus.problems] == ["x", "y"]


def test_a_damaged_file_is_reported_with_its_line(tmp_path):
    damaged = eaf({"tx": [("salt & pepper", 0, 900)]}).replace("&amp;", "&")
    line = damaged[: damaged.index("&")].count("\n") + 1
    files = {"talk.wav": None, "talk.eaf": eaf(HELLO), "other.eaf": damaged}
    [problem] = read(tmp_path, files).problems
    assert (problem.where, "salt &" in problem.reason) == (f"{tmp_path / 'other.eaf'}:{line}", True)


DECOMPOSED = unicodedata.normalize("NFD", "récit.wav")


@pytest.mark.parametrize(
    ("descriptor", "recording", "decoy"),
    [
        (link("file:///C:/Field Work/TALK.WAV"), "eaf/talk.wav", "eaf/session.wav"),
        (link("C:\\Field Work\\talk.wav"), "eaf/talk.wav", "other/talk.wav"),
        (link("file:///x/a.wav", relative="..\\Media\\A.wav"), "media/a.WAV", "other/a.wav"),
        (link("file:///x/100%25.wav", relative="./100%25.wav"), "eaf/100%25.wav", "eaf/100%.wav"),
        (link("file:///x/my%20talk.wav"), "eaf/my talk.wav", "eaf/session.wav"),
        (link("file:///x/50% #1?.wav"), "eaf/50% #1?.wav", "eaf/session.wav"),
        (link("file:///x/Récit.wav"), f"eaf/{DECOMPOSED}", "eaf/recit.wav"),
        (link("file://server/share/talk.wav"), "archive/2019/talk.wav", "eaf/other.wav"),
        (link("file:///D:/day2/ZOOM1.WAV"), "moved/day2/zoom1.wav", "moved/day1/ZOOM1.WAV"),
        (link("file:///x/talk.wav"), "eaf/talk.flac", "eaf/session.wav"),
        (link("file:///x/talk.wav"), "media/talk.wav", "media/talk.mp4"),
        (link("file:///x/ZOOM1.WAV"), "eaf/session.wav", "other/ZOOM1.WAV"),
    ],
)
def test_a_link_is_followed_however_it_was_written(tmp_path, descriptor, recording, decoy):
    files = {recording: None, decoy: None, "eaf/session.eaf": eaf(HELLO, [descriptor])}
    assert sorted(placed(read(tmp_path, files), tmp_path)) == sorted([(recording, 1), (decoy, 0)])


CAMERA, ROOM = link("s.mp4", 2000, "video/mp4"), link("s.wav", 500)


@pytest.mark.parametrize(
    ("present", "used"),
    [
        (["s.mp4", "s.wav", "lapel.wav"], ("s.wav", 1.5)),
        (["s.mp4"], ("s.mp4", 3)),
        (["s.mp4", "lapel.wav"], ("lapel.wav", 8)),
        (["s.flac"], ("s.flac", 1.5)),
        (["s.mov"], ("s.mov", 3)),
        (["far/S.MP4"], ("far/S.MP4", 3)),
    ],
)
def test_each_linked_recording_has_its_own_offset(tmp_path, present, used):
    document = eaf(HELLO, [CAMERA, ROOM, link("lapel.wav", 7000)])
    corpus = read(tmp_path, dict.fromkeys(present) | {"session.eaf": document})
    assert (placed(corpus, tmp_path), len(corpus.skipped)) == ([used], len(present) - 1)


@pytest.mark.parametrize(
    ("links", "others", "cause"),
    [
        ([link("a.wav"), link("b.wav", 900)], ["x/lost.wav"], "different offsets"),
        (["file:///gone/a.wav"], ["y/a.wav", "z/a.wav"], "could be it"),
        (["file:///gone/talk.wav"], [], "has annotations of its own"),
        ([link("x.wav", "soon")], [], "not a number"),
        ([link("x.wav", -1500)], ["x/x.wav"], "0.5 s before its recording"),
    ],
)
def test_a_doubtful_link_is_never_guessed(tmp_path, links, others, cause):
    files = {"good/talk.wav": None, "good/talk.eaf": eaf(HELLO), **dict.fromkeys(others)}
    corpus = read(tmp_path, files | {"x/lost.eaf": eaf({"tx": [("lost", 1000, 2000)]}, links)})
    [problem] = corpus.problems
    assert (cause in problem.reason, "lost" in texts(corpus)) == (True, False)


def test_several_files_add_up_and_each_keeps_its_offset(tmp_path):
    later = eaf({"tx": [("again", 0, 900)]}, [link("talk.wav", 5000)])
    files = {"talk.wav": None, "a.eaf": later, "b.eaf": eaf(HELLO), "b copy.eaf": eaf(HELLO)}
    for tiers in ((), "tx"):
        corpus = read(tmp_path, files, tiers=tiers)
        assert [(u.id, u.text, u.audio.offset) for u in corpus.utterances] == [
            ("talk-0001", "hello", 1),
            ("talk-0002", "again", 5),
        ]
        assert ["repeats" in entry.reason for entry in corpus.skipped] == [True]


def test_two_versions_of_a_segment_are_both_held_back_until_a_file_is_chosen(tmp_path):
    revised = eaf({"tx": [("hullo", 1020, 2000), ("more", 3000, 4000)]})
    files = {"talk.wav": None, "v1.eaf": eaf(HELLO), "v2.eaf": revised}
    corpus = read(tmp_path, files)
    assert (texts(corpus), [problem.text for problem in corpus.problems]) == (
        ["more"],
        ["hello", "hullo"],
    )
    assert texts(read(tmp_path, {}, tiers="tx,in=v2.eaf")) == ["hullo", "more"]


def test_a_copy_that_still_links_the_originals_recording_is_reported(tmp_path):
    later = eaf({"tx": [("later", 3000, 4000)]}, ["a.wav"])
    corpus = read(tmp_path, {"a.wav": None, "b.wav": None, "b.eaf": later})
    assert ["although b.wav" in entry.reason for entry in corpus.warnings] == [True]
    corpus = read(tmp_path, {"a.eaf": eaf(HELLO, ["a.wav"])})
    [problem] = corpus.problems
    assert (texts(corpus), problem.where) == (["hello", None], str(tmp_path / "b.eaf"))
    assert "links a.wav, although b.wav" in problem.reason


def test_annotations_on_the_same_slots_stay_apart(tmp_path):
    rows = [("one", 0, 900), ("one", 0, 900), ("uno", 0, 900)]
    corpus = read(tmp_path, {"talk.wav": None, "talk.eaf": eaf({"tx": rows})})
    assert (texts(corpus), len(corpus.skipped), len(corpus.warnings)) == (["one", "uno"], 1, 2)


def test_a_segment_with_nothing_on_the_chosen_tier_is_listed(tmp_path):
    child = annotation("REF_ANNOTATION", "hello", ANNOTATION_ID="c", ANNOTATION_REF="a2")
    child_tier = element("TIER", {"TIER_ID": "tx", "PARENT_REF": "ref"}, child)
    document = eaf({"ref": [("", 0, 1000), ("", 1000, 2000), ("", 2000, 3000)]}, more=child_tier)
    corpus = read(tmp_path, {"talk.wav": None, "talk.eaf": document})
    listed = [(entry.reason, entry.count) for entry in corpus.skipped]
    assert (texts(corpus), listed) == (["hello"], [("the segment has no text.", 2)])


def test_recordings_of_one_name_get_different_ids(tmp_path):
    files = {"a.wav": None, "a.mp4": None, "1.eaf": eaf(HELLO, ["a.wav"])}
    corpus = read(tmp_path, files | {"2.eaf": eaf(HELLO, ["a.mp4"])})
    assert [utterance.id for utterance in corpus.utterances] == ["a-0001", "a.2-0001"]


def test_a_saymore_session_needs_no_option(tmp_path):
    rows = [("one", 0, 900), ("%ignore%", 900, 2000), ("", 2000, 3000), ("%junk%", 3000, 4000)]
    tiers = {"Transcription": rows, "Phrase Free Translation": [("uno", 0, 900)]}
    wav = "s_StandardAudio.wav"
    recordings = [wav, "s.mp4", f"{wav}.oralAnnotations.wav"]
    recordings += [f"{wav}_Annotations/0_to_0.9_{kind}.wav" for kind in ("Careful", "Translation")]
    files = dict.fromkeys(recordings) | {f"{wav}.annotations.eaf": eaf(tiers, ["old name.wav"])}
    corpus = read(tmp_path, files)
    assert (texts(corpus), placed(corpus, tmp_path), corpus.problems) == (["one"], [(wav, 0)], [])
    assert sum(entry.count for entry in corpus.skipped) == 4 + 4  # Annotations, and recordings.


def test_a_file_that_is_not_elans_is_refused(tmp_path):
    with pytest.raises(SonantError, match="not an ELAN document"):
        read(tmp_path, {"talk.eaf": "<html></html>"})


@pytest.mark.parametrize(
    ("name", "mime"),
    [("récit 50%20 & co.WAV", "audio/x-wav"), ("a.flac", "audio/*"), ("a.mp4", "video/mp4")],
)
def test_a_written_file_links_its_recording_as_elan_does(tmp_path, name, mime):
    media, tiers = tmp_path / "my media" / name, {"tx": [Segment(1, 2, "a <b>")], "empty": []}
    text = format_elan(tiers, media, tmp_path / "out")
    corpus = read(tmp_path, {f"my media/{name}": None, "out/x.eaf": text})
    assert (texts(corpus), placed(corpus, tmp_path)) == (["a <b>"], [(f"my media/{name}", 1)])

    root = ElementTree.fromstring(text)
    assert root.find("HEADER/MEDIA_DESCRIPTOR").attrib == {
        "MEDIA_URL": f"file:///{media.as_posix().lstrip('/')}",
        "RELATIVE_MEDIA_URL": f"../my media/{name}",
        "MIME_TYPE": mime,
    }
    last_id = root.findtext("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']")
    assert root.find("TIER/ANNOTATION/*").get("ANNOTATION_ID") == f"a{last_id}"
    assert list(pympi.Eaf(tmp_path / "out/x.eaf").tiers) == ["tx", "empty"]
