"""`sonant distill`, on the language of tones."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import yaml

import sonant
from sonant.cli.main import run as command
from sonant.corpus.hashing import AudioHasher
from sonant.corpus.reader import read_corpus
from sonant.model.io import load_model
from sonant.recognition.recognizer import Recognizer
from sonant.training.distill.data import StudentData, drop_validation_text
from sonant.training.distill.student import size_limit
from tests import helpers
from tests.helpers import TINY, WORDS, random_sentences, speak, speak_long, utterance, write_table

OPTIONS = [f"--set={key}={value}" for key, value in TINY.items()]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SONANT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """A folder of long recordings with no transcripts, one of which is silent."""
    folder = tmp_path_factory.mktemp("talks")
    for seed in range(2):
        samples, _ = speak_long(random_sentences(40, seed=seed), pause=0.9)
        soundfile.write(folder / f"talk{seed}.flac", samples, 16_000)
    soundfile.write(folder / "silent.flac", np.zeros(160_000), 16_000)
    return folder


def distill(teacher, audio, out, settings=None, **options):
    options = {"updates": 2, "device": "cpu", "quiet": True} | options
    return sonant.distill(teacher, audio, out=out, overrides=TINY | (settings or {}), **options)


def manifest(run, name):
    path = run.path / f"distillation/data/{name}.jsonl"
    return read_corpus(path).utterances if path.exists() else []


def interrupt(*_):
    raise KeyboardInterrupt


def same_audio(first, second):
    return len(first) == len(second) and first.overlaps(second).all()


def test_the_student_learns_from_untranscribed_audio_alone(
    trained, corpus, talks, tmp_path, caplog
):
    teacher = shutil.copy(trained.model_path, tmp_path / "teacher.sonant")
    helpers.make_corpus(tmp_path / "valid", 12, seed=5)
    run = distill(
        teacher, talks, tmp_path / "small", valid=tmp_path / "valid", updates=240, quiet=False
    )
    assert not manifest(run, "transcribed")
    assert {utt.labels["labelled_by"] for utt in manifest(run, "model-labelled")} == {str(teacher)}
    assert sonant.evaluate(sonant.load(run), corpus).cer < 5
    assert "only silence" in caplog.text and "has no run folder" in caplog.text

    for name, model in (("teacher", teacher), ("student", run.model_path)):
        result = sonant.evaluate(sonant.load(model), tmp_path / "valid")
        size = model.stat().st_size / 1e6
        row = rf"{name} +{result.wer:.1f}% .* {result.cer:.1f}% .* {size:.1f} MB .* real time"
        assert re.search(row, caplog.text)
    assert "Compared with its teacher" in caplog.text


@pytest.mark.parametrize("form", ["nothing", "corpus", "copied files", "model file"])
def test_validation_and_test_data_stay_out_of_training(trained, corpus, talks, tmp_path, form):
    teacher, audio = trained, [] if form == "nothing" else [corpus, talks]
    if form == "copied files":
        audio = sorted(shutil.copytree(corpus, tmp_path / "copy").glob("*.wav"))
    elif form == "model file":
        teacher = shutil.copy(trained.model_path, tmp_path / "teacher.sonant")
    run = distill(teacher, audio, tmp_path / "small")
    old, new = load_model(trained).record, load_model(run).record
    test = AudioHasher()(read_corpus(f"{corpus}:test").utterances)
    assert same_audio(new.validated, old.validated)
    assert not new.trained.overlaps(old.validated | test).any()
    assert same_audio(AudioHasher()(manifest(run, "transcribed")), old.trained)
    labelled = manifest(run, "model-labelled")
    assert all("talk" in utt.id for utt in labelled) and bool(labelled) == (talks in audio)


def test_a_partly_transcribed_recording_is_labelled_around_its_annotations(trained, tmp_path):
    sentences = random_sentences(30, seed=3)
    samples, starts = speak_long(sentences, pause=0.9)
    (tmp_path / "test").mkdir()
    soundfile.write(tmp_path / "talk.flac", samples, 16_000)
    soundfile.write(tmp_path / "test/other.flac", samples[::-1], 16_000)
    firsts = np.cumsum([0, *map(len, sentences)])
    rows = [
        {"file_name": "talk.flac", "text": " ".join(sentences[n]), "split": split}
        | {"start": starts[firsts[n]] - 0.2, "end": starts[firsts[n + 1]] - 0.8}
        for n, split in ((3, "train"), (10, "dev"), (20, "test"))
    ]
    write_table(tmp_path / "notes.csv", rows)
    audio = [tmp_path / name for name in ("notes.csv", "talk.flac", "test/other.flac")]
    labelled = manifest(distill(trained, audio, tmp_path / "small"), "model-labelled")
    assert len(labelled) >= 20 and {utt.audio.source.path.name for utt in labelled} == {"talk.flac"}
    for span in (utt.audio for utt in labelled):
        end = span.offset + span.duration
        assert all(end <= row["start"] + 2e-3 or row["end"] <= span.offset + 2e-3 for row in rows)


def test_the_teacher_hears_nothing_twice_however_the_command_is_continued(
    trained, talks, tmp_path, monkeypatch, caplog
):
    heard, real = [], Recognizer.transcribe_corpus

    def interrupted_once(self, utterances):
        for utt, result in zip(utterances, real(self, utterances), strict=True):
            if self.model.path == trained.model_path:
                if len(heard) == 30 and not (tmp_path / "stopped").exists():
                    (tmp_path / "stopped").touch()
                    raise KeyboardInterrupt
                heard.append(utt.audio)
            yield result

    monkeypatch.setattr(Recognizer, "transcribe_corpus", interrupted_once)
    out, start = tmp_path / "small", ["distill", str(trained.path), str(talks), *OPTIONS]
    arguments = [*start, "--device=cpu", f"--out={out}"]
    assert command([*arguments, "--updates=2"]) == 130
    assert command(["train", str(talks), f"--out={out}"]) == 2
    assert command(["resume", str(out)]) == 2 and "distill command again" in caplog.text
    assert command([*arguments, "--updates=2"]) == 0 and "pieces are labelled" in caplog.text
    assert command(["resume", str(out), "--updates=3"]) == 0
    assert command([*arguments, "--updates=4"]) == 0
    assert helpers.events(sonant.Run(out), "train")[-1]["update"] == 4
    assert command([*arguments, "--seed=1"]) == 2 and "other arguments (seed)" in caplog.text
    assert caplog.text.count("Compared with its teacher") == 2

    other = tmp_path / "live"
    assert command([*start, f"--out={other}", "--preset=streaming", "--updates=2"]) == 0
    assert sonant.load(other).can_stream
    assert len(heard) == len(set(heard)) > 60


def test_the_student_inherits_the_text_policy_and_the_lms_text(corpus, tmp_path):
    text = helpers.write_text(tmp_path / "text.txt", "dab cab")
    options = {"text": {"case": "upper"}, "lm_text": [text, corpus], "updates": 2}
    teacher = helpers.train(corpus, tmp_path / "teacher", {"lm.all_ngrams": True}, **options)
    model = load_model(distill(teacher, [], tmp_path / "small"))
    assert model.settings.text == load_model(teacher).settings.text
    assert {"DAB", "CAB"} <= set(model.lm.words) and model.lm.transcript_ngrams == "shared"
    text.unlink()
    with pytest.raises(sonant.SonantError, match=r"lm\.text, .* is no longer there"):
        distill(teacher, [], tmp_path / "other")


def test_the_student_inherits_the_lexicon(corpus, tmp_path):
    entries = (f"{word} {' '.join(word.upper())}" for word in WORDS)
    lexicon = helpers.write_text(tmp_path / "words.dict", *entries)
    teacher = helpers.train(corpus, tmp_path / "teacher", lexicon=lexicon, updates=2)
    student = load_model(distill(teacher, [], tmp_path / "small"))
    assert (
        student.inventories["ctc"]["lexicon"] == load_model(teacher).inventories["ctc"]["lexicon"]
    )


def test_a_hugging_face_teacher_takes_its_validation_data_from_the_audio(corpus, tmp_path):
    helpers.tiny_pretrained(tmp_path / "hf")
    soundfile.write(tmp_path / "new.wav", speak("ab ab"), 16_000)
    audio = [corpus, tmp_path / "new.wav"]
    run = distill(f"hf:{tmp_path / 'hf'}", audio, tmp_path / "small", confidence=0)
    assert len(manifest(run, "valid")) == 5 and len(manifest(run, "transcribed")) == 55
    assert len(manifest(run, "model-labelled")) == 1
    assert yaml.safe_load(run.recipe_path.read_text())["init"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --valid transcribed speech"),
        ({"valid": ":test"}, "is a test split"),
        ({"preset": "streamin"}, "no preset"),
        ({"settings": {"optimizer.rate": 1}}, "optimizer.rate"),
        ({"minutes": 1}, "Keep one"),
        ({"confidence": 2}, "from 0 to 1"),
    ],
)
def test_mistakes_show_before_any_labelling(trained, corpus, talks, tmp_path, options, message):
    teacher = shutil.copy(trained.model_path, tmp_path / "teacher.sonant")
    options = options | ({"valid": f"{corpus}{options['valid']}"} if "valid" in options else {})
    with pytest.raises(sonant.SonantError, match=message):
        distill(teacher, talks, tmp_path / "small", **options)
    assert not (tmp_path / "small").exists() and not (tmp_path / "cache/transcripts").exists()


def test_model_labelled_text_is_never_a_reference(trained, talks, tmp_path):
    assert command(["data", "label", str(trained.path), str(talks), f"--out={tmp_path / 'l'}"]) == 0
    with pytest.raises(sonant.SonantError, match="A model wrote the transcripts"):
        distill(trained, [], tmp_path / "small", valid=tmp_path / "l")


def test_pieces_that_say_a_validation_sentence_are_held_out_despite_mistakes():
    def sentences(*texts):
        return [utterance(f"u{n}", text) for n, text in enumerate(texts)]

    known = "Good evening, and welcome to the programme."
    new = "The river rose overnight and carried off the old wooden bridge."
    training = sentences(known, *(f"sentence number {n}" for n in range(70)))
    data = StudentData(training, [], sentences(known, new), "", [])
    copies = ["the river rows over night and carried of the old wooden bridge", f"{known} {new}"]
    others = [known, "they built a wooden bridge for the new road to the market", "the river"]
    kept, problems = drop_validation_text(sentences(*copies, *others), data)
    assert [piece.text for piece in kept] == others and len(problems) == 2
    talk = [utterance("talk", text) for text in (new, "yes", "yes")]
    talk = [replace(u, audio=replace(u.audio, offset=50.0 * n)) for n, u in enumerate(talk)]
    assert drop_validation_text(talk, data)[0] == talk[2:]
    commands = StudentData([], [], sentences(*[new] * 20), "", [])
    assert not drop_validation_text(sentences(new), commands)[1]


def test_the_student_grows_with_all_the_audio_but_only_so_far():
    def limit(hours, settings=None):
        return size_limit(helpers.recipe(settings), np.full(900 * hours, 4.0))

    assert not limit(1) and not limit(50, {"model.encoder.width": 256})
    assert (limit(50)["model.encoder.width"], limit(50)["model.encoder.layers"]) == (96, 12)
    conformer = limit(50, {"model.encoder.kind": "conformer"})
    assert conformer == {"model.encoder.width": 128, "model.encoder.layers": 6}


def test_the_preset_is_always_named_so_that_no_pretrained_encoder_is_chosen(
    trained, tmp_path, monkeypatch
):
    calls = []
    monkeypatch.setattr("sonant.training.api.train", lambda *_, **options: calls.append(options))
    distill(trained, [], tmp_path / "small")
    assert [options["preset"] for options in calls] == ["ctc"]


def test_recordings_with_no_speech_are_listed(trained, tmp_path, caplog):
    audio = tmp_path / "audio"
    audio.mkdir()
    soundfile.write(audio / "silent.wav", np.zeros(160_000), 16_000)
    (audio / "broken.wav").write_bytes(b"RIFF" + bytes(100))
    run = distill(trained, audio, tmp_path / "small")
    left_out = (run.path / "distillation/data/left-out.jsonl").read_text()
    assert "silent.wav" in left_out and "broken.wav" in left_out and "adds nothing" in caplog.text

    teacher = shutil.copy(trained.model_path, tmp_path / "teacher.sonant")
    helpers.make_corpus(tmp_path / "valid", 3, seed=5)
    with pytest.raises(sonant.SonantError, match=r"(?s)found no speech.*silent\.wav"):
        distill(teacher, audio, tmp_path / "other", valid=tmp_path / "valid")
    assert not (tmp_path / "other").exists()


def test_a_folder_in_use_is_never_written_to(trained, talks):
    for out, message in ((trained.path, "already holds a run"), (talks, "empty")):
        before = sorted(out.iterdir())
        with pytest.raises(sonant.SonantError, match=message):
            distill(trained, talks, out)
        assert sorted(out.iterdir()) == before


def test_a_student_that_is_stopped_while_training_goes_on_without_its_teacher(
    trained, talks, tmp_path
):
    teacher = shutil.copytree(trained.path, tmp_path / "teacher")
    (tmp_path / "link").symlink_to(tmp_path)
    whole = distill(teacher, talks, tmp_path / "link/whole", updates=6)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sonant.training.worker._select_final_model", interrupt)
        distill(teacher, talks, tmp_path / "stopped", updates=6)
    shutil.rmtree(teacher)
    shutil.rmtree(tmp_path / "cache")
    resumed = distill(teacher, talks, tmp_path / "stopped", updates=6)
    first, second = load_model(whole).state_dict(), load_model(resumed).state_dict()
    assert all(first[name].equal(second[name]) for name in first)
