"""Label Studio's JSON, JSON-MIN and CSV exports."""

import json

import pytest

from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.utils.errors import SonantError
from tests.corpus.folders import described
from tests.corpus.writers import put


def typed(text, name="answer", region=None, **times):
    value = {"text": [text], **times}
    return {"id": region, "from_name": name, "type": "textarea", "value": value}


def labelled(label, region, **times):
    value = {"labels": [label], "channel": 0, **times}
    return {"id": region, "from_name": "labels", "type": "labels", "value": value}


def task(number, address, *annotations):
    data = {"audio": address, "text": "a draft"}
    annotations = [{"was_cancelled": False} | annotation for annotation in annotations]
    return {"id": number, "annotations": annotations, "data": data, "total_annotations": 1}


def minimal(number, address, **fields):
    return {"audio": address, "id": number, **fields, "annotator": 1, "annotation_id": number}


def export(root, tasks, *recordings, **options):
    for name in recordings:
        put(root / name, b"")
    put(root / "project-1.json", json.dumps(tasks))
    return read_corpus(root, reading=Reading(**options))


@pytest.mark.parametrize(
    ("address", "path"),
    [
        ("/data/upload/3/1a2b3c4d-my_talk_2.wav", "audio/my talk (2).wav"),
        ("/data/upload/3/1a2b3c4d-a.wav", "upload/3/1a2b3c4d-a.wav"),
        ("/data/local-files/?d=field/day%201/a.wav", "day 1/a.wav"),
        ("s3://bucket/a.wav?signature=x", "a.wav"),
    ],
)
def test_label_studio_addresses_lead_to_the_recordings(tmp_path, address, path):
    full = task(1, address, {"result": [typed("go")]})
    for record in (full, minimal(1, address, transcription="go")):
        assert described(export(tmp_path, [record], path), tmp_path) == [(path, "go")]


def test_label_studio_regions_in_both_exports(tmp_path):
    first, second = {"start": 0.5, "end": 2}, {"start": 3, "end": 4.25}
    results = [labelled("Speaker 1", "r", **first), labelled("Speaker 2", "s", **second)]
    results += [typed("stop", region="s", **second), typed("go", region="r", **first)]
    regions = [result["value"] for result in results[:2]]
    for record in (
        task(1, "a.wav", {"result": results}),
        minimal(1, "a.wav", labels=regions, transcription=["go", "stop"]),
    ):
        actual = [
            (item.audio.offset, item.audio.duration, item.text, item.label("speaker"))
            for item in export(tmp_path, [record], "a.wav").utterances
        ]
        assert actual == [(0.5, 1.5, "go", "Speaker 1"), (3, 1.25, "stop", "Speaker 2")]
    with pytest.raises(SonantError, match="Export the project as JSON"):
        export(tmp_path, [minimal(1, "a.wav", labels=regions, transcription="go")])


def test_label_studio_uses_one_annotation_of_a_task_and_lists_the_rest(tmp_path):
    old, new = ({"result": [typed(text)], "updated_at": text} for text in ("2020", "2021"))
    tasks = [
        task(1, "a.wav", new, old),
        task(2, "b.wav", old | {"ground_truth": True}, new),
        task(3, "c.wav", new | {"was_cancelled": True}),
        task(4, "d.wav") | {"predictions": [new]},
        task(5, "e.wav", {"result": [labelled("Noise", "r", start=0, end=1)]}),
    ]
    corpus = export(tmp_path, tasks)
    assert [item.text for item in corpus.utterances] == ["2021", "2020"]
    assert sum(problem.count for problem in corpus.skipped) == 5


def test_label_studio_asks_which_of_two_text_areas_is_the_transcript(tmp_path):
    tasks = [task(1, "a.wav", {"result": [typed("ari", "kichwa"), typed("sí", "spanish")]})]
    with pytest.raises(SonantError, match=r"kichwa, spanish.*--column text="):
        export(tmp_path, tasks)
    assert export(tmp_path, tasks, columns={"text": "kichwa"}).utterances[0].text == "ari"


def test_two_uploads_of_one_name_are_not_given_the_same_recording(tmp_path):
    tasks = [minimal(n, f"/data/upload/1/0000000{n}-a.wav", text="go") for n in (1, 2)]
    with pytest.raises(SonantError, match=r"several uploads could be a\.wav"):
        export(tmp_path, tasks, "a.wav")
