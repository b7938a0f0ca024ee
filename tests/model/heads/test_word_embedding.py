import numpy as np
import pytest
import torch
from torch.nn import functional as F

from sonant import SonantError
from sonant.model.heads.word_embedding import read_word_vectors
from sonant.model.hf_transformers import load_text_encoder
from tests.helpers import hear, tiny_hybrid, tiny_text_encoder, write_text

VECTORS = {"a": [1.0, 0, 2], "b": [0, 3.0, 0], "</s>": [-1.0, 1, 1]}


@pytest.fixture
def vectors(tmp_path):
    lines = [" ".join([word, *map(str, vector)]) for word, vector in VECTORS.items()]
    return str(write_text(tmp_path / "words.vec", "4 3", "other 1 1 1", *lines))


def embedded(vectors, width=3, **settings):
    model = tiny_hybrid(embedding={"vectors": vectors, "width": width, **settings})
    model.text_head().load_init_weights()
    return model.text_head(), *hear(model, 30, 12, targets=[[1, 0, 2], [2]])


@pytest.mark.parametrize("distance", ["cosine", "squared"])
def test_the_distance_is_averaged_within_utterances_and_then_across(vectors, distance, caplog):
    head, taps, batch = embedded(vectors, distance=distance)
    assert "no word vector (1)" in caplog.text
    predicted = head.embedding.predict(head.forward_batch(taps, batch).output.features)
    measure = F.mse_loss if distance == "squared" else lambda *x: 1 - F.cosine_similarity(*x).mean()
    first = measure(predicted[0, [0, 2, 3]], torch.tensor(list(VECTORS.values())))
    second = measure(predicted[1, :2], torch.tensor(list(VECTORS.values())[1:]))
    torch.testing.assert_close(head.loss("embedding", taps, batch).mean(), (first + second) / 2)


def test_fused_probabilities_are_the_mixture_and_no_share_is_the_plain_decoder(vectors):
    plain, *inputs = embedded(vectors)
    forced = plain.forward_batch(*inputs)
    torch.testing.assert_close(
        forced.log_probs, plain.output(forced.output.features).log_softmax(2)
    )
    head, *inputs = embedded(vectors, share=0.3, sharpness=2)
    by_vector = 2 * head.embedding.predict(forced.output.features) @ head.embedding.table.T
    expected = 0.7 * forced.log_probs.exp() + 0.3 * by_vector.softmax(2)
    torch.testing.assert_close(head.forward_batch(*inputs).log_probs.exp(), expected)


def test_shares_by_token_are_learned_logged_and_renormalised(vectors):
    head, taps, batch = embedded(vectors, share=0.3, share_is="per_token", unit_length=True)
    head.embedding.share.data = torch.tensor([-3.0, 0, 3, 0])
    torch.testing.assert_close(
        head.forward_batch(taps, batch).log_probs.exp().sum(2), torch.ones(2, 4)
    )
    head.loss("", taps, batch).mean().backward()
    assert head.embedding.share.grad.all()
    assert head.metrics(taps, batch)["embedding_share"].mean().item() == pytest.approx(0.5)
    assert not head.embedding.table.requires_grad


@pytest.mark.parametrize(("sharpness_is", "count"), [("learned", 1), ("per_token", 4)])
def test_the_sharpness_and_the_table_can_learn(vectors, sharpness_is, count):
    head, taps, batch = embedded(vectors, share=0.3, sharpness_is=sharpness_is, trainable=True)
    head.loss("", taps, batch).mean().backward()
    assert head.embedding.sharpness.grad.numel() == count
    assert head.embedding.sharpness.grad.any() and head.embedding.table.grad.any()


def test_a_text_encoders_pieces_are_averaged_into_ours(tmp_path):
    import transformers

    source = tiny_text_encoder(tmp_path)
    encoded = transformers.AutoTokenizer.from_pretrained(tmp_path)("ab b", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(tmp_path)(**encoded).last_hidden_state[0].data
    words, _ = load_text_encoder(source).embed([[" ab", " b"], list("a longer text")])
    torch.testing.assert_close(words, torch.stack([expected[1:3].mean(0), expected[3]]))
    head, taps, batch = embedded(source, width=8)
    assert 0 < head.loss("embedding", taps, batch).mean() < 2


def test_vectors_are_found_in_another_case_and_without_a_header(tmp_path):
    path = write_text(tmp_path / "v", "The 1 2 ", "the 3 4", "ÉTÉ 5 6")
    loaded = read_word_vectors(path, ["the", "THE", "été", "gone"])
    assert {word: vector.tolist() for word, vector in loaded.items()} == {
        "the": [3, 4],
        "THE": [1, 2],
        "été": [5, 6],
    }
    assert loaded["the"].dtype == np.float32


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["2 3", "a 1 2"], ":2: 'a' needs 3 numbers"),
        (["2 3", "a 1 2 nan"], ":2: 'a' needs 3 numbers"),
        (["2 3", "z 1 2 3"], "none of the tokens"),
        (["2 4", "a 1 2 3 4"], "has a width of 4"),
        ([], ":1: this does not start a file of vectors"),
    ],
)
def test_bad_vectors_are_refused(tmp_path, lines, message):
    with pytest.raises(SonantError, match=message):
        embedded(str(write_text(tmp_path / "v", *lines)))
