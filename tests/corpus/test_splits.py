import pytest

from sonant.corpus.compat_v1 import ReadingV1
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.corpus.splits import sample_utterances, split_role
from sonant.utils.errors import SonantError
from tests.corpus.folders import texts
from tests.corpus.writers import put
from tests.helpers import utterance


def test_roles():
    names = ["train-clean-100", "TEST", "train_dev", "eval92", "validated", "contest"]
    assert list(map(split_role, names)) == ["train", "test", "valid", "test", None, None]


def test_a_larger_sample_contains_a_smaller_one_in_any_order():
    utterances = [utterance(f"u{n}") for n in range(200)]
    assert (
        sample_utterances(utterances, 30)[:10]
        == sample_utterances(utterances[::-1], 10)
        != utterances[:10]
    )


def table(root, splits, heading="split"):
    """The text of each row is the name of its split."""
    rows = [f"{number}.wav,{split or 'none'},{split}" for number, split in enumerate(splits)]
    return put(root / "list.csv", [f"file,text,{heading}", *rows])


def tables(root, splits):
    for split in splits:
        put(root / f"{split}.csv", f"file,text\n{split}.wav,{split}\n")
    return root


def folders(root, splits):
    for split in splits:
        put(root / f"{split}/a.wav", b"")
        put(root / f"{split}/a.txt", split)
    return root


def paths(root, splits):
    return put(
        root / "list.csv", ["file,text", *(f"wav/{split}/a.wav,{split}" for split in splits)]
    )


def sorted_texts(data, role, **options):
    return sorted(texts(data, role, **options))


LAYOUTS = [table, tables, folders, paths]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_split_of_a_role_is_used_and_the_others_are_listed(tmp_path, layout):
    data = layout(tmp_path, ["train", "train-extra", "Training", "trian", "dev", "test", "eval"])
    corpus = read_corpus(data, "train")
    assert sorted(item.text for item in corpus.utterances) == ["Training", "train", "train-extra"]
    [misspelt] = corpus.problems
    assert "--split train=trian" in misspelt.reason
    assert sorted((item.split, item.count) for item in corpus.skipped) == [
        (split, 1) for split in ("dev", "eval", "test")
    ]
    assert len(sorted_texts(data, "train", splits={"train": "trian"})) == 4
    assert (sorted_texts(data, "test"), sorted_texts(f"{data}:train", "train")) == (
        ["eval", "test"],
        ["train"],
    )
    assert ["'trian'" in item.reason for item in read_corpus(data).warnings] == [True]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("first", "second"), [("tr", "te"), ("trn", "tst"), ("tr05", "et05")])
def test_abbreviated_splits_are_asked_about(tmp_path, layout, first, second):
    data = layout(tmp_path, [first, second])
    for role in ("train", "test"):
        with pytest.raises(SonantError, match=f"--split train={first} --split test={second}"):
            read_corpus(data, role)
    assignments = {"train": first, "test": second}
    assert [sorted_texts(data, role, splits=assignments) for role in assignments] == [
        [first],
        [second],
    ]
    assert read_corpus(data, "test", Reading(splits=assignments)).has_test_data
    assert sorted_texts(data, "train", splits={"train": "*"}) == sorted([first, second])
    assert sorted_texts(f"{data}:{first}", "train") == [first]


@pytest.mark.parametrize("splits", [["apprentissage", "essai"], ["1", "2"], ["", "te"], ["te"]])
def test_a_column_of_unknown_splits_is_never_taken_whole(tmp_path, splits):
    with pytest.raises(SonantError, match="not clear which is for training"):
        read_corpus(table(tmp_path, splits), "train")


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("names", [["north", "south"], ["Evan", "Tess"], ["en", "et", "fi", "fr"]])
def test_the_names_of_people_and_places_are_no_splits(tmp_path, layout, names):
    assert sorted_texts(layout(tmp_path, names), "train") == names


@pytest.mark.parametrize("layout", LAYOUTS)
def test_trainset_and_testset(tmp_path, layout):
    data = layout(tmp_path, ["TrainSet", "testset"])
    assert (sorted_texts(data, "train"), sorted_texts(data, "test")) == (["TrainSet"], ["testset"])


def test_a_wildcard_takes_rows_with_no_split_but_never_test_rows(tmp_path):
    data = table(tmp_path, ["", "extra", "test", "te"])
    assert sorted_texts(data, "train", splits={"train": "*", "test": "te"}) == ["extra", "none"]


def test_splits_in_a_column_of_another_name_are_asked_about(tmp_path):
    data = table(tmp_path, ["train", "test"], heading="usage")
    with pytest.raises(SonantError, match="--column split=usage"):
        read_corpus(data, "train")
    assert sorted_texts(data, "train", columns={"split": "usage"}) == ["train"]
    assert sorted_texts(data, "train", where="usage=train") == ["train"]
    assert sorted_texts(data, "train", columns={"split": ""}) == ["test", "train"]


def test_a_split_that_is_part_of_another_is_used_once(tmp_path):
    put(tmp_path / "train.csv", "file,text\na.wav,x\nb.wav,y\n")
    put(tmp_path / "train_small.csv", "file,text\na.wav,x\n")
    corpus = read_corpus(tmp_path, "train")
    assert ([item.text for item in corpus.utterances], len(corpus.skipped)) == (["x", "y"], 1)


def test_a_split_with_no_usable_row_is_still_listed(tmp_path):
    data = put(tmp_path / "a.csv", "file,text,split\na.wav,x,train\n,y,test\n,z,train-2\n")
    assert len(read_corpus(data).problems) == 2
    corpus = read_corpus(data, "train")
    assert ([item.text for item in corpus.problems], corpus.skipped[0].split) == (["z"], "test")


def test_a_run_of_version_1_reads_the_splits_that_it_began_with(tmp_path):
    def read(splits):
        corpus = read_corpus(table(tmp_path, splits), "train", reading=ReadingV1())
        return [item.text for item in corpus.utterances]

    assert (read(["train", "train-extra"]), read(["tr", "te"])) == (["train"], ["tr", "te"])


@pytest.mark.parametrize("layout", [folders, paths])
def test_a_speaker_can_be_set_aside_wherever_her_folder_lies(tmp_path, layout, caplog):
    data = layout(tmp_path, ["north/ana", "north/maria", "south/bo"])
    assignments = {"test": "maria", "train": "*"}
    assert sorted_texts(data, "train", splits=assignments) == ["north/ana", "south/bo"]
    assert (sorted_texts(data, "test", splits=assignments), caplog.text) == (["north/maria"], "")
    sorted_texts(data, "train", splits=assignments | {"test": "mraia"})
    assert "--split test=mraia names no split" in caplog.text


def test_a_split_that_is_left_out_is_counted_without_what_its_reader_skipped(tmp_path):
    put(folders(tmp_path, ["train", "test"]) / "test/a.lab", "test")
    skipped = read_corpus(tmp_path, "train").skipped
    assert [(item.count, "'test'" in item.reason) for item in skipped] == [(1, True), (1, False)]


def test_a_stray_file_makes_no_split(tmp_path):
    put(folders(tmp_path, ["ana", "bo"]) / "dev/plans.txt", "Record more")
    assert sorted_texts(tmp_path, "train") == ["ana", "bo"]
