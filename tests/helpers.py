"""Tiny models and corpora for the tests.

The corpora are in a synthetic language in which each letter is a tone, which a tiny model learns in
seconds.
"""

import csv
import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

import sonant
from sonant.audio.io import Audio, AudioSpan
from sonant.corpus.batch import Batch, Example, pad_features
from sonant.corpus.utterance import Utterance
from sonant.model.io import load_model, save_model
from sonant.model.model import Model, ModelSettings
from sonant.text.punctuation.labels import LabelReader
from sonant.text.punctuation.training import train_punctuator
from sonant.training.config.loader import RecipeBuilder, preset_path
from sonant.training.config.schema import Recipe
from sonant.utils.schedules import Clock, Clocks

ROOT = Path(__file__).parents[1]
TONES = {"a": 350, "b": 700, "c": 1300, "d": 2300}
WORDS = ("ab", "cad", "dc", "bad", "a")
LETTER_SECONDS, PAUSE_SECONDS = 0.12, 0.16
TINY = {
    "model.encoder.width": 32,
    "model.encoder.layers": 2,
    "batch.seconds": 8,
    "validation.every": "100%",
    "validation.train_sample": 0,
    "threads": 1,
}
STREAMING_ENCODERS = [
    {"kind": "lean", "history": 5},
    {"kind": "conformer", "ahead": 0},
    {"kind": "transformer", "history": 6},
    {"kind": "lstm", "bidirectional": False},
    {"kind": "lstm", "future": 2},
    {"kind": "gru", "future": 1, "pyramid": [2]},
]


def speak(text, rate=16_000, seed=0):
    """Synthesise a text as float32 samples, with a tone for each letter and faint noise."""
    time = np.arange(round(LETTER_SECONDS * rate)) / rate
    pause = np.zeros(round(PAUSE_SECONDS * rate))
    pieces = [pause]
    for letter in text:
        tone = np.sin(2 * np.pi * TONES.get(letter, 3300) * time) * np.hanning(len(time))
        pieces.append(pause if letter == " " else 0.5 * tone)
    samples = np.concatenate([*pieces, pause])
    return (samples + np.random.default_rng(seed).normal(0, 0.003, len(samples))).astype("float32")


def write_table(path, rows, **options):
    """Write dictionaries as the rows of a CSV file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)


def make_corpus(folder, count, test=0, seed=0, speakers=12):
    """Write a corpus, and return its manifest's rows."""
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count + test):
        text = " ".join(rng.choice(WORDS, rng.integers(1, 4)))
        soundfile.write(folder / f"u{index}.wav", speak(text, seed=index), 16_000)
        rows.append({"file_name": f"u{index}.wav", "text": text, "speaker": f"s{index % speakers}"})
        if test:
            rows[-1]["split"] = "train" if index < count else "test"
    write_table(folder / "metadata.csv", rows)
    return rows


def train(data, out, settings=None, **options):
    """Train a tiny model quietly, with `settings` as further recipe overrides."""
    options.setdefault("device", "cpu")  # Only the CPU repeats a run bit for bit.
    return sonant.train(data, out=out, overrides=TINY | (settings or {}), quiet=True, **options)


def written_tones():
    """Yield sentences in which Cad is a name, a comma follows bad, and a question ends in dc."""
    for size in range(1, 5):
        for words in itertools.permutations(WORDS, size):
            text = " ".join(words).replace("cad", "Cad").replace("bad ", "bad, ")
            yield text[0].upper() + text[1:] + ("?" if words[-1] == "dc" else ".")


def with_punctuator(run, folder):
    """Save a run's model with what `written_tones` teaches, and return the new model."""
    model = load_model(run.model_path)
    model.punctuator = train_punctuator([written_tones()], LabelReader(model.settings.text))
    save_model(model, folder / "written.sonant")
    return load_model(folder / "written.sonant")


def recipe(settings=None, preset="ctc"):
    """Return the checked recipe of a preset with these overrides."""
    builder = RecipeBuilder()
    builder.add_file(preset_path(preset))
    builder.apply_overrides({"data.train": "somewhere"} | (settings or {}))
    with builder.locating_errors():
        return Recipe.parse(builder.document).check()


def clocks(update, total=100, per_epoch=10, scores=()):
    """Return clocks that all stand at this update."""
    clock = Clock(update, total, per_epoch, tuple(scores))
    return Clocks(clock, clock, clock)


def tiny_model(encoder="lean", **settings):
    """Return an untrained model with a CTC head, `ctc`, and another on the first layer, `low`."""
    torch.manual_seed(0)
    document = {
        "encoder": {"kind": encoder, "width": 16, "layers": 2, "dropout": 0, **settings},
        "heads": {"ctc": "ctc", "low": {"kind": "ctc", "tap": "layer1"}},
    }
    inventories = dict.fromkeys(document["heads"], {"symbols": [" ", "a", "b"]})  # noqa: RUF024
    return Model(ModelSettings.parse(document), inventories)


def tiny_hybrid(symbols=" ab", **attention):
    """Return a model with the heads `attention`, `backward` and `ctc`, whose scores are peaked."""
    torch.manual_seed(0)
    decoder = {"kind": "lstm", "width": 16, "dropout": 0} | attention.pop("decoder", {})
    heads = {
        "attention": {"kind": "attention", "decoder": decoder, **attention},
        "backward": {"kind": "attention", "decoder": decoder, "backward": True},
        "ctc": "ctc",
    }
    document = {"encoder": {"width": 16, "layers": 1, "dropout": 0}, "heads": heads}
    model = Model(
        ModelSettings.parse(document), {name: {"symbols": list(symbols)} for name in heads}
    )
    for head in model.heads.values():
        head.output.weight.data *= 5
    return model.eval()


def tiny_transducer(decoder="stateless", **settings):
    """Return an untrained RNN-T model, whose scores are peaked."""
    torch.manual_seed(0)
    head = {"kind": "transducer", "decoder": {"kind": decoder, "width": 16, "dropout": 0}}
    document = {
        "encoder": {"width": 16, "layers": 1, "dropout": 0},
        "heads": {"own": head | settings},
    }
    model = Model(ModelSettings.parse(document), {"own": {"symbols": list(" ab")}})
    model.text_head().joiner.output.weight.data *= 5
    return model.eval()


def tiny_streaming(encoder=(), head="ctc", frontend=()):
    """Return a model that streams in chunks of 160 ms, with the heads `own` and `ctc`."""
    torch.manual_seed(0)
    document = {
        "frontend": {"kind": "logmel", "normalise": "running", **dict(frontend)},
        "encoder": {"kind": "lean", "width": 16, "layers": 2, "dropout": 0, **dict(encoder)},
        "heads": {"own": head, "ctc": "ctc"},
        "decode": {"chunk_seconds": 0.16},
    }
    inventories = {name: {"symbols": list(" ab")} for name in document["heads"]}
    model = Model(ModelSettings.parse(document), inventories)
    for head in model.heads.values():  # So that it writes letters.
        output = getattr(head, "joiner", head).output
        output.weight.data *= 5
        output.bias.data[0] -= 8
        output.bias.data[3:] -= 6
    return model.eval()


def in_pieces(sequence, seed=0):
    """Split a sequence into pieces of random sizes, from zero to a few thousand."""
    sizes = np.random.default_rng(seed).uniform(0, 1, len(sequence)) ** 4 * 3000
    edges = sizes.astype(int).cumsum()
    return np.split(sequence, edges[edges < len(sequence)])


def streamed(recognizer, samples, rate=16_000):
    """Feed the samples to a stream in random pieces, and return all of its results."""
    stream = recognizer.stream(rate)
    return [
        result for piece in in_pieces(samples) for result in stream.feed(piece)
    ] + stream.close()


@torch.no_grad()
def transducer_score(head, taps, ids, max_per_frame=99):
    """Compute the RNN-T log-probability of `ids` by listing every alignment to the frames."""
    read, joiner = torch.tensor([[head.blank, *ids]]), head.joiner
    predicted = head.decoder(read, head.decoder.init_state(1, ()), ()).features[0]
    summed = joiner.hear(taps["encoder"].values[0])[:, None] + joiner.recall(predicted)
    table, totals = joiner.output(summed.tanh()).log_softmax(2).numpy(), []
    for times in itertools.combinations_with_replacement(range(len(table)), len(ids)):
        if all(times.count(frame) <= max_per_frame for frame in times):
            blanks = (table[t, sum(frame <= t for frame in times), -1] for t in range(len(table)))
            totals.append(sum(blanks) + sum(table[t, u, ids[u]] for u, t in enumerate(times)))
    return float(np.logaddexp.reduce(totals))


def tiny_lm(path, symbols=" ab", **settings):
    """Write an untrained neural LM, and return its head."""
    torch.manual_seed(1)
    decoder = {"kind": "lstm", "width": 16} | settings.pop("decoder", {})
    head = {"kind": "lm", "decoder": decoder, **settings}
    document = {"frontend": "text", "encoder": "none", "heads": {"lm": head}}
    model = Model(ModelSettings.parse(document), {"lm": {"symbols": list(symbols)}}).eval()
    model.head("lm").output.weight.data *= 5
    save_model(model, path)
    return model.head("lm")


def tiny_text_encoder(folder):
    """Write a BERT with random weights, whose pieces are the tones' letters."""
    import transformers

    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *TONES,
        *(f"##{char}" for char in TONES),
    ]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(pieces), num_attention_heads=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(dict(zip(pieces, range(99), strict=False))).save_pretrained(folder)
    return f"hf:{folder}"


def tiny_pretrained(folder, family="wav2vec2", has_head=True, **changes):
    """Write a network of `transformers` with random weights, and return it."""
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 8}
    sizes |= {"intermediate_size": 16, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
    if family == "whisper":
        sizes = {"d_model": 16, "encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 16}
        sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    extractor = transformers.Wav2Vec2FeatureExtractor()
    if family == "wav2vec2-bert":
        sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 32, "vocab_size": 8, "conv_depthwise_kernel_size": 5}
        extractor = transformers.SeamlessM4TFeatureExtractor()
    maker = transformers.AutoModelForCTC if has_head else transformers.AutoModel
    torch.manual_seed(0)
    network = maker.from_config(transformers.AutoConfig.for_model(family, **sizes | changes)).eval()
    for parameter in network.parameters():  # No two norms or biases are then alike.
        parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    vocabulary = ["<pad>", "<s>", "</s>", "<unk>", "|", "A", "B", "'"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocabulary)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    extractor.save_pretrained(folder)
    return network


def hear(model, *frames, targets=None):
    """Run the model on random utterances of these lengths, and return its taps and the batch."""
    rows = zip(frames, targets or [None] * len(frames), strict=True)
    batch = batch_of([example("", n, ids and dict.fromkeys(model.heads, ids)) for n, ids in rows])
    return model(batch.inputs.to(next(model.parameters()).dtype), batch.lengths), batch


def utterance(name, text="a", audio=None, **labels):
    """Return an utterance, whose audio file need not exist."""
    return Utterance(name, AudioSpan.of(audio or f"{name}.wav"), text, labels)


def example(name, frames, targets=None):
    """Return a training example with this many frames of random features."""
    features = np.random.default_rng(frames).normal(size=(frames, 40)).astype("float32")
    targets = {head: np.array(ids, "int32") for head, ids in (targets or {}).items()}
    return Example(utterance(name), frames / 100, frames, lambda: features, targets=targets)


def batch_of(examples):
    """Pad the examples into a batch."""
    return Batch(examples, *pad_features([item.features() for item in examples]))


def last_state(run):
    """Return the tensors of a run's latest checkpoint."""
    return load_file(max(Path(run).glob("checkpoints/state-*")))


def same_tensors(first, second):
    """Return whether two dictionaries hold exactly the same tensors."""
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def events(run, event, **fields):
    """Return a run's lines of metrics for this event that have these fields."""
    required = {"event": event, **fields}.items()
    return [line for line in run.metrics() if required <= line.items()]


def real_data(name):
    """Return the path of a real corpus, or skip the test if it is missing."""
    folder = os.environ.get("SONANT_DATA")
    if not (folder and Path(folder, name.partition(":")[0]).exists()):
        pytest.skip(f"SONANT_DATA does not name a folder that holds {name}")
    return Path(folder, name)


def write_text(path, *lines):
    """Write the lines to a file, and return its path."""
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def random_sentences(count, words=WORDS, seed=0, longest=3):
    """Return lists of words, which are drawn by Zipf's law."""
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(1, len(words) + 1)
    sizes = rng.integers(1, longest + 1, count)
    return [rng.choice(words, size, p=shares / shares.sum()).tolist() for size in sizes]


def speak_long(sentences, pause=0.5):
    """Synthesise the sentences as one recording, and return it with each word's start time."""
    parts, starts, time = [], [], 0.0
    for seed, sentence in enumerate(sentences):
        start = time + PAUSE_SECONDS
        for word in sentence:
            starts.append(start)
            start += len(word) * LETTER_SECONDS + PAUSE_SECONDS
        room = np.random.default_rng(seed).normal(0, 0.003, round(pause * 16_000))
        parts += [speak(" ".join(sentence), seed=seed), room.astype("float32")]
        time += (len(parts[-2]) + len(room)) / 16_000
    return np.concatenate(parts), starts


def posteriors(symbols, *frames, floor=1e-6):
    """Return a table of log-probabilities, with the blank, `_`, in its last column.

    Each frame is a symbol, or a dictionary of symbols and their probabilities.
    """
    classes = [*symbols, "_"]
    table = np.full((len(frames), len(classes)), floor)
    for row, frame in zip(table, frames, strict=True):
        for symbol, share in ({frame: 1} if isinstance(frame, str) else frame).items():
            row[classes.index(symbol)] += share
    return np.log(table / table.sum(axis=1, keepdims=True)).astype("float32")


def spoken_file(text, kind="WAV"):
    """Return the bytes of an audio file in which the text is spoken."""
    return Audio(speak(text), 16_000).encode(kind)


def eventually(find, seconds=120):
    """Call `find` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
