"""What a run validates on, and what it says that the score means."""

import itertools
import shlex
from types import SimpleNamespace

import pytest
import soundfile

import sonant
from sonant.corpus.holdout import SPLIT_VERSION
from sonant.model.io import find_run_recipe, load_model
from sonant.training.config.schema import Recipe
from sonant.training.data.splits import DataSplits
from sonant.training.reporting.report import _format_fraction, _train_command
from tests.helpers import make_corpus, real_data, recipe, speak, train, write_table

WORDS = ["".join(letters) for letters in itertools.product("abcd", repeat=4)]
PROMPTS = [" ".join(WORDS[i : i + 3]) for i in range(0, 120, 3)]


def split_data(data, settings=None):
    base = {"data.train": str(data), "validation.split_version": SPLIT_VERSION}
    return DataSplits(recipe(base | (settings or {})))


def table(path, rows):
    """Each file has bytes of its own. Splitting decodes none."""
    for row in rows:
        (path.parent / row["file_name"]).write_text(row["file_name"])
    write_table(path, rows)
    return path


def readings(speakers, texts=PROMPTS, **columns):
    return [
        {"file_name": f"{speaker}-{n}.wav", "text": text, "speaker": f"s{speaker}", **columns}
        for speaker in speakers
        for n, text in enumerate(texts)
    ]


def values(dataset, label):
    return {item.text if label == "text" else item.label(label) for item in dataset.utterances}


def test_shared_prompts_give_a_set_of_new_sentences_and_one_of_new_speakers(tmp_path):
    data = split_data(table(tmp_path / "all.csv", readings(range(20))))
    new, known = data.validation["valid"], data.validation["known-sentences"]
    assert data.selection_tags == ["valid"] and len(values(new, "text")) == 4
    assert not values(new, "text") & values(data.main, "text")
    assert not values(known, "speaker") & values(data.main, "speaker")
    assert sum(len(dataset.utterances) for dataset in (new, known, data.main)) == 800
    assert str(new.novelty) == "new sentences from 19 training speakers"
    assert str(known.novelty) == "training sentences from 1 new speaker"


@pytest.mark.parametrize("is_named", [False, True])
def test_a_given_set_that_repeats_the_prompts_does_not_select(tmp_path, is_named):
    rows = readings(range(8), split="train") + readings([8, 9], split="dev")
    path = table(tmp_path / "all.csv", rows)
    data = split_data(path, {"validation.sets.dev": f"{path}:dev"} if is_named else {})
    assert list(data.validation) == (
        ["new-sentences", "dev"] if is_named else ["valid", "known-sentences"]
    )
    first, second = data.validation.values()
    assert not values(first, "text") & values(data.main, "text")
    assert len(second.utterances) == (80 if is_named else 72)


def test_a_fixed_set_of_commands_is_all_trained_on(tmp_path):
    data = split_data(table(tmp_path / "all.csv", readings(range(20), PROMPTS[:12])))
    assert list(data.validation) == ["valid"] and len(values(data.main, "text")) == 12
    assert "sentences that training did not have" in data.validation["valid"].novelty.caveat
    data = split_data(
        table(tmp_path / "more.csv", readings(range(20))), {"validation.new_sentences": False}
    )
    assert len(values(data.main, "text")) == 40


def test_audio_that_is_on_both_sides_leaves_one(tmp_path):
    rows = [{"file_name": f"{n}.wav", "text": word} for n, word in enumerate(WORDS[:100])]
    path = table(tmp_path / "all.csv", rows)
    (tmp_path / "copy.wav").write_bytes((tmp_path / "7.wav").read_bytes())
    write_table(tmp_path / "some.csv", [*rows[:5], {"file_name": "copy.wav", "text": WORDS[7]}])
    data = split_data(path, {"validation.sets.dev": str(tmp_path / "some.csv")})
    assert (len(data.main.utterances), len(data.validation["dev"].utterances)) == (94, 6)

    data = split_data(path, {"validation.sets.dev": str(path)})
    assert list(data.validation) == ["valid"] and len(data.main.utterances) == 90
    assert not values(data.validation["valid"], "id") & values(data.main, "id")


def test_what_a_model_labelled_never_validates(tmp_path):
    human = table(
        tmp_path / "human.csv",
        [{"file_name": f"h{n}.wav", "text": word} for n, word in enumerate(WORDS[:40])],
    )
    drafts = table(
        tmp_path / "drafts.csv",
        [
            {"file_name": f"d{n}.wav", "text": word, "labelled_by": "m"}
            for n, word in enumerate(WORDS[40:])
        ],
    )
    data = split_data(human, {"data.drafts": {"path": str(drafts), "mix_into": "train"}})
    assert values(data.validation["valid"], "corpus") == {"train"}
    assert len(data.training["drafts"].utterances) == 216
    for source, settings in [(drafts, {}), (human, {"validation.sets.dev": str(drafts)})]:
        with pytest.raises(sonant.SonantError, match="A model wrote"):
            split_data(source, settings)


def test_a_run_validates_on_nothing_that_its_first_model_learned(trained, corpus, tmp_path):
    first = tmp_path / "first.sonant"
    first.write_bytes(trained.model_path.read_bytes())
    run = train(corpus, tmp_path / "run", init=first, split_by="utterance", updates=2)
    before, after = load_model(first).record, load_model(run).record
    assert len(after.validated) and not after.validated.overlaps(before.trained).any()
    assert before.trained.overlaps(after.all_trained).all()
    first.unlink()
    assert len(load_model(sonant.resume(run, updates=3, quiet=True)).record.inherited) == 55


def test_the_verdict_gives_both_scores_and_the_model_keeps_them(tmp_path):
    rows = readings(range(5), PROMPTS[:36])
    for seed, row in enumerate(rows):
        soundfile.write(tmp_path / row["file_name"], speak(row["text"], seed=seed), 16_000)
    write_table(tmp_path / "metadata.csv", rows)
    run = train(tmp_path, tmp_path / "run", updates=60)
    new, known = load_model(run).record.scores
    assert new.data.startswith("new sentences") and known.data.startswith(
        "training sentences from 1 new"
    )
    log = (run.path / "log.txt").read_text()
    assert (
        f"valid: {new}" in log and f"known-sentences: {known}" in log and log.count("Next, ") == 1
    )
    assert str(new) in run.report_path.read_text()
    again = sonant.evaluate(sonant.load(run), tmp_path / "metadata.csv")
    assert again.utterances == new.utterances and again.cer == pytest.approx(new.cer, abs=1)


def test_no_score_is_given_where_nothing_could_be_held_out(tmp_path):
    make_corpus(tmp_path / "data", 8)
    run = train(tmp_path / "data", tmp_path / "run", updates=1)
    assert not load_model(run).record.scores
    assert "nothing shows how good it is" in (run.path / "log.txt").read_text()


def test_rates_are_put_in_plain_words():
    rates = 13.7, 0.43, 5.2, 33, 45.6, 81, 100.9
    assert [_format_fraction(rate, "word") for rate in rates] == [
        *("one word in seven", "one word in 230", "one word in 19", "one word in three"),
        *("half of the words", "eight words in ten", "nearly every word"),
    ]


def test_malayalam_is_validated_on_sentences_that_nobody_reads_in_training():
    data = split_data(real_data("malayalam"))
    assert not values(data.validation["valid"], "text") & values(data.main, "text")
    assert len(values(data.validation["valid"], "text")) >= 30


def test_commands_that_are_mixed_with_open_speech_are_all_trained_on(tmp_path):
    commands = table(tmp_path / "commands.csv", readings(range(20), WORDS[200:210]))
    rows = [{"file_name": f"free{n}.wav", "text": " ".join(WORDS[n : n + 2])} for n in range(150)]
    mixed = {"data.free": {"path": str(table(tmp_path / "free.csv", rows)), "mix_into": "train"}}
    assert len(values(split_data(commands, mixed).main, "text")) == 10


def test_a_few_true_transcripts_among_many_of_a_model_validate_alone(tmp_path):
    rows = [
        {"file_name": f"{n}.wav", "text": WORDS[n], "labelled_by": "model" * (n >= 8)}
        for n in range(100)
    ]
    valid = split_data(table(tmp_path / "all.csv", rows)).validation["valid"]
    assert valid.is_training_data and values(valid, "text") == set(WORDS[:8])


def test_the_suggested_command_keeps_the_options_that_decide_the_score(corpus, tmp_path):
    make_corpus(other := tmp_path / "other speech", 20, seed=5)
    run = train(corpus, tmp_path / "run", valid=other, text={"case": "upper"}, updates=1)
    trainer = SimpleNamespace(run=run, recipe=Recipe.parse(find_run_recipe(run.model_path)))
    assert shlex.split(_train_command(trainer))[2:] == [
        *(str(corpus), "--valid", str(other), '--set=model.text.case="upper"')
    ]


@pytest.mark.parametrize(
    ("settings", "num_set_aside"),
    [
        ({}, 80),
        ({"model.heads.who": {"kind": "classifier", "label": "speaker"}, "losses.who": 1}, 80),
        ({f"model.heads.{head}.transcript": "speaker" for head in ("ctc", "intermediate")}, 0),
        ({"validation.split_version": 2}, 0),  # A run that began with them must resume with them.
    ],
)
def test_what_no_task_can_learn_from_is_set_aside_and_listed(tmp_path, settings, num_set_aside):
    rows = readings(range(6)) + readings([6, 7], [""] * 40)
    splits = split_data(table(tmp_path / "metadata.csv", rows), settings)
    assert len(splits.main.untranscribed) == num_set_aside
    assert sum(not item.text for item in splits.main.utterances) == 80 - num_set_aside
    assert sum("no transcript" in str(problem) for problem in splits.problems) == num_set_aside
