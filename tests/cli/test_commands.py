import json
import subprocess
import sys

import pytest
import soundfile

from tests.helpers import ROOT, TINY, make_corpus, speak, train

SMALL = [f"--set={key}={value}" for key, value in TINY.items()]


def test_train_prints_its_plan_first_and_only_its_folder_as_a_result(sonant, corpus):
    arguments = "--updates", 2, "--valid", f"exam={corpus}:test", "--split-by", "recording"
    status, out, err = sonant("train", corpus, *arguments, *SMALL)
    assert (status, out) == (0, f"runs/{corpus.name}\n")
    assert err.index("only reported on") < err.index("Model ") < err.index("update 2: valid WER")
    assert "held out by recording" in err
    assert sonant("resume", out.strip(), "--updates", 3)[:2] == (0, out)
    assert sonant("train", corpus, *arguments, *SMALL)[1] == f"runs/{corpus.name}-2\n"


def test_eval_prints_a_json_line_for_each_set(sonant, trained, corpus):
    status, out, _ = sonant("eval", trained.path, corpus, f"{corpus}:train", "--json", "--greedy")
    test, training = map(json.loads, out.splitlines())
    fields = "data wer cer utterances words failed audio_seconds decode_seconds wer_interval"
    fields += " substitutions deletions insertions scored_as bleu sentence_accuracy"
    fields += " cer_interval left_out trained_on validated_on"
    assert (status, set(test)) == (0, set(fields.split()))
    assert (test["utterances"], test["wer"], training["utterances"]) == (12, 0, 60)
    assert "WER 0.00% (95% interval" in sonant("eval", trained.path, corpus)[1]


def test_transcribe_files_folders_and_corpora(sonant, trained, corpus, tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/output.txt").touch()
    for name, text in (("one", "cad ab"), ("two", "dc")):
        soundfile.write(f"clips/{name}.flac", speak(text), 16_000)
    assert sonant("transcribe", trained.path, "clips/one.flac")[:2] == (0, "cad ab\n")
    assert sonant("transcribe", trained.model_path, "clips")[:2] == (0, "one\tcad ab\ntwo\tdc\n")
    assert sonant("transcribe", trained.path, f"{corpus}:test")[1].count("\n") == 12

    inputs = "clips/two.flac", "absent.wav", "clips/one.flac"
    status, out, err = sonant("transcribe", trained.path, *inputs, "--format", "jsonl")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (status, [line["text"] for line in lines]) == (2, ["dc", "", "cad ab"])
    assert list(lines[0]) == ["id", "audio", "duration", "text", "words"]
    assert list(lines[0]["words"][0]) == ["word", "start", "end", "confidence"]
    assert "absent.wav is missing" in err


def test_a_printed_preset_can_be_trained_from(sonant, corpus, tmp_path):
    assert "wav2letter " in sonant("presets")[1]
    (tmp_path / "mine.yaml").write_text(sonant("presets", "wav2letter")[1])
    status, _, err = sonant("train", corpus, "--config", "mine.yaml", "--updates", 10, *SMALL)
    assert (status, "Stage 3 of 3: main" in err) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "no data"),
        ("train nowhere", "nowhere does not exist"),
        ("train .", "not in a corpus format"),
        ("train DATA --minutes 1 --epochs 1", "Keep one"),
        ("train DATA --minutes 0", "--minutes: "),
        ("train DATA --minutes nan", "finite"),
        ("train DATA --minutes soon", "--minutes"),
        ("train DATA --minuts 1", "--minutes"),
        ("train DATA --preset conformr", "Did you mean 'conformer'"),
        ("train DATA --set seed", "KEY=VALUE"),
        ("train DATA --data DATA", "NAME=DATA"),
        ("train DATA --valid DATA:train --split-by speaker", "Drop one"),
        ("train DATA --plugin absent.py", "neither a file"),
        ("train DATA --init absent", "does not exist"),
        ("resume .", "not a run folder"),
        ("eval . DATA", "holds no model"),
        ("transcribe .", "nothing to transcribe"),
        ("fly", "fly"),
    ],
)
def test_a_mistake_exits_2_with_a_message(sonant, corpus, arguments, message):
    status, out, err = sonant(*arguments.replace("DATA", str(corpus)).split())
    assert (status, out) == (2, "")
    assert message in err


def test_a_broken_plug_in_is_blamed_by_line(sonant, corpus, tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\nx / 0\n")
    status, _, err = sonant("train", corpus, "--plugin", "broken.py")
    assert (status, "broken.py:2: the plug-in failed with ZeroDivisionError" in err) == (2, True)


def test_opening_a_model_never_imports_its_plug_in_unasked(corpus, tmp_path):
    options = {"config": ROOT / "examples/plugin.yaml", "plugins": [ROOT / "examples/plugin.py"]}
    train(corpus, tmp_path, updates=1, **options)
    command = [sys.executable, "-m", "sonant", "eval", tmp_path, corpus]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "--plugin" in result.stderr) == (2, True)


def test_help_imports_nothing_heavy():
    code = "import sys, sonant.cli.main as m; m.run(['--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "transcribe" in loaded
    assert not {"torch", "numpy", "pydantic"} & set(loaded.split())


@pytest.mark.parametrize(("test", "scored_on"), [(3, "On test"), (0, "On validation")])
def test_the_demo_takes_a_corpus_of_ones_own(sonant, tmp_path, test, scored_on):
    make_corpus(tmp_path / "data", 24, test)
    status, out, _ = sonant("demo", "data", "--minutes", 0.01)
    assert status == 0
    assert all(
        text in out for text in (scored_on, "recognised:", "Report: runs/demo/run/report.html")
    )


def test_examples_of_effects_can_be_listened_to(sonant, corpus, tmp_path):
    assert sonant("data", "augment", corpus / "u0.wav", "--out", "all")[:2] == (0, "all\n")
    assert len({path.read_bytes() for path in tmp_path.glob("all/u0-*.flac")}) == 14
    options = "--effect", "echo", "--set", "augment.resample.factor=2", "--count", 1
    sonant("data", "augment", corpus, "--out", "some", *options)
    echo, original, fast = (
        soundfile.info(path).frames for path in sorted(tmp_path.glob("some/*.flac"))
    )
    assert (echo, 2 * fast) == (original, original)
    assert (
        "cannot be heard" in sonant("data", "augment", corpus, "--out", "x", "--effect", "speed")[2]
    )
