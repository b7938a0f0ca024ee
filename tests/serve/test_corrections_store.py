"""The corpus in a folder of corrections."""

import json
import shutil
from contextlib import closing

from sonant.audio.io import Audio
from sonant.corpus.reader import read_corpus
from sonant.serve.corrections import CorrectionStore
from tests.helpers import ROOT, speak, write_table

FIXTURES = ROOT / "tests/fixtures"
MODEL = str(FIXTURES / "run-v1")


def texts(folder):
    return [utt.text.strip() for utt in read_corpus(folder, None).utterances]


def test_a_refused_correction_is_kept_but_stays_out_until_it_is_learned(tmp_path):
    with closing(CorrectionStore(tmp_path, MODEL)) as history:
        _, refused = (history.add(Audio(speak("ab"), 16_000), text, "") for text in ("=ab", "dc"))
        assert ",=" not in (tmp_path / "metadata.csv").read_text()  # No formula.
        vars(refused).update(status="refused", reason="Validation got worse.", heard_after="dc")
        history.commit()
        assert texts(tmp_path) == ["=ab"]
    with closing(CorrectionStore(tmp_path, str(FIXTURES / "phones-v1.sonant"))) as history:
        again = history.corrections[1]
        assert (again.status, again.text, texts(tmp_path)) == ("waiting", "dc", ["=ab"])
        history.model_path_for(again).touch()
        vars(again).update(status="learned", reason=None)
        history.commit()
        assert texts(tmp_path) == ["=ab", "dc"]


def test_a_folder_of_version_1_loses_its_refused_row_and_nothing_else(tmp_path):
    folder = shutil.copytree(FIXTURES / "corrections-v1", tmp_path / "corrections")
    record = json.loads((path := folder / "learning/history.json").read_text())
    record["corrections"][1] |= {"status": "refused", "reason": "Worse.", "heard_after": "b"}
    path.write_text(json.dumps(record))
    rows = [
        {"file_name": f"audio/0000{n}.flac", "text": text} for n, text in ((1, "cab"), (2, "b"))
    ]
    write_table(folder / "metadata.csv", rows)
    with closing(CorrectionStore(folder, MODEL)) as history:
        assert [correction.text for correction in history.corrections] == ["cab", "b"]
    assert texts(folder) == ["cab"] and len(list(folder.glob("audio/*"))) == 2
