"""Fine-tune w2v-BERT 2.0 on the Kichwa hour by the usual `transformers` CTC recipe, for a set time.

python benchmarks/hf_finetuning.py --minutes 60 [--layers 24] [--frozen 0] [--lr 5e-5]

As usual, `Wav2Vec2BertForCTC` learns characters with AdamW, a linear warm-up and decay, gradients
clipped to a norm of 1, batches of similar lengths, and no dropout or masking. It decodes greedily.

These things are changed in its favour, for a CPU. The schedule follows the clock, and batches are
small, so that there are many updates. The encoder can be cut short and its lower layers frozen, and
the new layers can have a learning rate of their own. It uses bfloat16 if the processor has that.
Loading the model, computing the features and scoring are not timed.

Choose the options with `--score dev`, and then score the test chapters once.
"""

import argparse
import itertools
import resource
import sys
import time

import numpy as np
import torch
import transformers
from common import corpus, print_hardware

from sonant.audio.io import read_signal
from sonant.corpus.batch import BatchSettings, split_into_batches
from sonant.corpus.options import Reading
from sonant.corpus.reader import read_corpus
from sonant.model.hf_hub import download_model
from sonant.text.orthography import infer_policy
from sonant.text.scoring import ErrorRates, UtteranceScore
from sonant.utils.devices import cpu_has

RATE, FRAMES_PER_SECOND = 16_000, 50
WARMUP = 0.1
LOG_SECONDS = 60
NO_REGULARISATION = "attention_dropout hidden_dropout feat_proj_dropout mask_time_prob layerdrop"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="hf:facebook/w2v-bert-2.0")
    add("--minutes", type=float, default=60)
    add("--chapters", type=int, default=5, help="train on this many chapters")
    add("--layers", type=int, default=24, help="cut off the layers above this one")
    add("--frozen", type=int, default=0, help="freeze this many of the lowest layers")
    add("--lr", type=float, default=5e-5)
    add("--head-lr", type=float, help="that of the new layers, by default --lr")
    add("--batch-seconds", type=float, default=12)
    add("--adapter", action=argparse.BooleanOptionalAction, default=True, help="add_adapter")
    add("--score", nargs="+", choices=["dev", "test"], default=["dev", "test"])
    add("--every", type=int, default=1, help="score one utterance in this many")
    return parser.parse_args()


def read_utterances(path):
    return read_corpus(path, None, Reading(tiers=["default"])).utterances


def compute_features(extractor, utterance):
    """Return an utterance's inputs, as the feature extractor's `pad` takes them."""
    inputs = extractor(read_signal(utterance.audio).resample(RATE), sampling_rate=RATE)
    return {"input_features": inputs.input_features[0][inputs.attention_mask[0] == 1]}


def mixed_precision():
    return torch.autocast("cpu", torch.bfloat16, enabled=cpu_has("avx512_bf16", "amx_bf16"))


def build_network(folder, num_letters, options):
    """Load the encoder under a new CTC head, whose blank is its last class."""
    network = transformers.Wav2Vec2BertForCTC.from_pretrained(
        folder,
        num_hidden_layers=options.layers,
        add_adapter=options.adapter,
        vocab_size=num_letters + 1,
        pad_token_id=num_letters,
        ctc_loss_reduction="mean",
        ctc_zero_infinity=True,
        **dict.fromkeys(NO_REGULARISATION.split(), 0.0),
    )
    if options.frozen:
        network.base_model.feature_projection.requires_grad_(False)
        network.base_model.encoder.layers[: options.frozen].requires_grad_(False)
    return network


def build_optimizer(network, options):
    """Return AdamW, with each group's peak learning rate as its `peak_lr`."""
    groups = [{"params": [], "peak_lr": lr} for lr in (options.lr, options.head_lr or options.lr)]
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups["lm_head." in name or ".adapter." in name]["params"].append(parameter)
    return torch.optim.AdamW(groups, weight_decay=0, fused=True)


def endless_batches(seconds, batch_seconds):
    """Yield the indices of batches of similar lengths, which differ from epoch to epoch."""
    rng, settings = np.random.default_rng(0), BatchSettings(seconds=batch_seconds)
    while True:
        order = (seconds * rng.uniform(0.95, 1.05, len(seconds))).argsort()
        batches = split_into_batches(order, seconds, settings)
        yield from (batches[index] for index in rng.permutation(len(batches)))


def train(network, extractor, features, labels, options):
    """Train until the time is up."""
    seconds = np.array([len(one["input_features"]) / FRAMES_PER_SECOND for one in features])
    optimizer, losses, audio = build_optimizer(network.train(), options), [], 0.0
    started = logged = time.monotonic()
    for update, batch in enumerate(endless_batches(seconds, options.batch_seconds), 1):
        inputs = extractor.pad([features[i] for i in batch], return_tensors="pt")
        targets = torch.nn.utils.rnn.pad_sequence([labels[i] for i in batch], True, -100)
        with mixed_precision():
            loss = network(**inputs, labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        progress = min((time.monotonic() - started) / (60 * options.minutes), 1)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * min(progress / WARMUP, (1 - progress) / (1 - WARMUP))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        audio += seconds[batch].sum()
        if progress == 1 or time.monotonic() > logged + LOG_SECONDS:
            done = f"{update} updates, {audio / seconds.sum():.2f} epochs"
            print(f"{progress:.0%}: {done}, loss {np.mean(losses):.3f}", flush=True)
            losses, logged = [], time.monotonic()
        if progress == 1:
            return


@torch.inference_mode()
def transcribe(network, extractor, utterance, letters):
    """Decode one utterance greedily."""
    inputs = extractor.pad([compute_features(extractor, utterance)], return_tensors="pt")
    with mixed_precision():
        path = network(**inputs).logits[0].argmax(dim=1).tolist()
    return "".join([*letters, ""][index] for index, _ in itertools.groupby(path))


def main():
    options = parse_options()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print_hardware()
    print(options)

    folder = download_model(options.model)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    chapters = (corpus(f"kichwa/train/Chapter{n + 1}.eaf") for n in range(options.chapters))
    utterances = [utterance for path in chapters for utterance in read_utterances(path)]
    policy = infer_policy([utterance.text for utterance in utterances])
    utterances = [utterance for utterance in utterances if policy.apply(utterance.text)]
    texts = [policy.apply(utterance.text) for utterance in utterances]
    letters = sorted(set("".join(texts)))
    labels = [torch.tensor([letters.index(letter) for letter in text]) for text in texts]
    features = [compute_features(extractor, utterance) for utterance in utterances]

    network = build_network(folder, len(letters), options)
    train(network, extractor, features, labels, options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Peak memory: {peak * (1 if sys.platform == 'darwin' else 1024) / 1e9:.1f} GB")

    network.eval()
    for split in options.score:
        scores = ErrorRates(
            UtteranceScore(
                utterance.id,
                policy.apply(utterance.text),
                policy.apply(transcribe(network, extractor, utterance, letters)),
            )
            for utterance in read_utterances(corpus(f"kichwa/{split}"))[:: options.every]
        )
        wer = "WER {:.1f} ({:.1f} to {:.1f})".format(scores.wer, *scores.wer_interval())
        cer = "CER {:.1f} ({:.1f} to {:.1f})".format(scores.cer, *scores.cer_interval())
        print(f"{split}, {len(scores.comparisons)} utterances: {wer}, {cer}", flush=True)


if __name__ == "__main__":
    main()
