"""Training on mixes, stored features, phones and declared letters."""

import kaldiio
import pytest

import sonant
from sonant.audio.features import LogMel
from sonant.model.heads.ctc import CtcHead
from tests.corpus.writers import put
from tests.helpers import WORDS, make_corpus, speak, train, write_table


def spy_on_targets(monkeypatch):
    real, seen = CtcHead.batch_targets, []

    def tokens(self, taps, batch):
        targets = real(self, taps, batch)
        if batch.clocks and self.name == "ctc":
            pairs = zip(batch.examples, targets, strict=True)
            seen.append([(ex.utterance.id, tuple(target)) for ex, target in pairs])
        return targets

    monkeypatch.setattr(CtcHead, "batch_targets", tokens)
    return seen


def test_corpora_are_filtered_mixed_by_weight_and_validated_together(corpus, tmp_path, monkeypatch):
    make_corpus(tmp_path / "other", 40, seed=1)
    seen = spy_on_targets(monkeypatch)
    options = {"weights": [1, 3], "reading": sonant.Reading(where="id!=u7")}
    run = train([corpus, tmp_path / "other"], tmp_path / "run", updates=40, **options)
    assert sum(batch[0][0].startswith("train2/") for batch in seen) == 30
    assert not {"train/u7", "train2/u7"} & {name for batch in seen for name, _ in batch}
    assert "valid: 8 utterances" in (run.path / "log.txt").read_text()
    assert sonant.resume(run, updates=41, quiet=True).metrics()[-1]["update"] == 41
    with pytest.raises(sonant.SonantError, match="one --weight for each"):
        train([corpus, corpus], tmp_path / "no", weights=[1])


def test_a_model_learns_from_stored_features(corpus, tmp_path):
    rows, mel = make_corpus(tmp_path / "audio", 50), LogMel(16_000, 23, 400, 160)
    features = {row["file_name"]: mel(speak(row["text"], seed=n)) for n, row in enumerate(rows)}
    put(tmp_path / "data/text", [f"{row['file_name']} {row['text']}" for row in rows])
    kaldiio.save_ark(str(tmp_path / "f.ark"), features, str(tmp_path / "data/feats.scp"))
    recognizer = sonant.load(train(tmp_path / "data", tmp_path / "run", updates=200))
    assert sonant.evaluate(recognizer, tmp_path / "data").wer <= 5
    with pytest.raises(sonant.SonantError, match="23 stored features"):
        recognizer.transcribe(corpus / "u0.wav")


def test_a_model_learns_phones_through_a_lexicon_that_it_keeps(corpus, tmp_path, monkeypatch):
    lines = [f"{word.upper()} {' '.join(f'{letter}x' for letter in word)}" for word in WORDS]
    lexicon = put(tmp_path / "lexicon", [*lines, "A(2) ax dx"])
    units = {"kind": "phone", "lexicon": str(lexicon), "sample": 0.2, "writes": "phones"}
    seen = spy_on_targets(monkeypatch)
    run = train(corpus, tmp_path / "run", {"model.heads.ctc.units": units}, updates=200)
    lexicon.unlink()
    assert sonant.load(run).transcribe(speak("cad ab"), sample_rate=16_000).text == "cx ax dx ax bx"
    result = sonant.evaluate(sonant.load(run), corpus)
    assert (result.scored_as, result.wer <= 5) == ("phones", True)
    assert "valid PER" in (run.path / "log.txt").read_text()
    spellings = {pair for batch in seen for pair in batch}
    assert len(spellings) > len(dict(spellings))


def test_declared_letters_and_tags_are_units_and_unseen_letters_are_errors(tmp_path, caplog):
    rows = make_corpus(tmp_path / "data", 6)
    write_table(tmp_path / "data/train.csv", [row | {"text": "nga: [hum]"} for row in rows[:5]])
    write_table(tmp_path / "data/dev.csv", [rows[5] | {"text": "ngé"}])
    (tmp_path / "data/metadata.csv").unlink()
    text = {"alphabet": ["ng", ":"], "tags": "keep"}
    run = train(tmp_path / "data", tmp_path / "run", text=text, updates=150)
    assert sonant.load(run).head.units.tokens == [" ", ":", "[hum]", "a", "ng"]
    assert "cannot write: é" in caplog.text
    assert sonant.evaluate(sonant.load(run), f"{tmp_path}/data:dev").wer >= 100


def test_only_the_user_can_allow_commands(tmp_path):
    make_corpus(tmp_path / "audio", 1)
    put(tmp_path / "data/wav.scp", f"a cat {tmp_path}/audio/u0.wav | cat |")
    data = put(tmp_path / "data/text", "a ab").parent
    with pytest.raises(sonant.SonantError, match="no such key"):
        train(data, tmp_path / "run", {"data.train.allow_commands": True}, updates=1)
    run = train(data, tmp_path / "run", reading=sonant.Reading(allow_commands=True), updates=1)
    with pytest.raises(sonant.SonantError, match="--allow-commands"):
        sonant.resume(run, updates=2)
    sonant.resume(run, updates=2, allow_commands=True, quiet=True)
