"""Compare the AN4 test WER of each recipe in examples/attention with its baseline's.

They train for the same number of epochs. Each run has one thread. Runs are kept in FOLDER, and
finished ones are reused.

python benchmarks/attention_methods.py FOLDER
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import corpus, evaluate, print_hardware, sonant, with_interval

from sonant.corpus.reader import read_corpus
from sonant.model.hf_transformers import load_text_encoder
from sonant.text.lexicon import read_lexicon
from sonant.text.normalizer import TextPolicy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()

EXAMPLES = Path(__file__).resolve().parents[1] / "examples/attention"
AN4, LIBRISPEECH = corpus("an4").resolve(), corpus("librispeech").resolve()
HYBRID, FINETUNE_EPOCHS = ["--preset", "hybrid"], ["--epochs", options.epochs / 5]
WORDS = [f"--set=model.heads.{head}.units=word" for head in ("ctc", "attention")]
PREREQUISITES = {
    "teacher": [AN4, *HYBRID, "--epochs", 3 * options.epochs],
    "hybrid": [AN4, *HYBRID],
    "other": [LIBRISPEECH, "--epochs", 3, "--set=lm.enabled=false", "--set=model.encoder.width=80"],
}
RUNS = {path.stem: [AN4, "--config", path] for path in sorted(EXAMPLES.glob("*.yaml"))} | {
    "ctc": [AN4],
    "las": [AN4, "--preset", "las"],
    "words": [AN4, *HYBRID, *WORDS],
    "continued": [AN4, *HYBRID, "--init=runs/hybrid", "--set=optimizer.lr=0.001", *FINETUNE_EPOCHS],
}
RUNS["mbr"] += FINETUNE_EPOCHS
RUNS["deep-fusion"] += FINETUNE_EPOCHS
RUNS["text-input"][0] = "phones.jsonl"
SEARCHES = {
    "hybrid": [["--search=kind=rescore"], ["--search=ctc_weight=0"]],
    "backward": [["--search=splice=true"], ["--search=backward_weight=0"]],
}


def write_inputs():
    """Write word vectors from a text encoder, and a manifest whose inputs are phone strings."""
    utterances = read_corpus(AN4).utterances
    words = sorted(
        {word for utt in utterances if utt.split == "train" for word in utt.text.split()}
    )
    encoder = load_text_encoder("hf:sentence-transformers/all-MiniLM-L6-v2")
    rows = zip([*words, "</s>"], encoder.embed([[word] for word in [*words, "."]]), strict=True)
    lines = [" ".join([word, *map(str, vector[0].tolist())]) for word, vector in rows]
    Path("words.vec").write_text("\n".join([f"{len(lines)} {encoder.width}", *lines]))
    lexicon = read_lexicon(AN4 / "etc/an4.dic", TextPolicy(case="upper"))
    with open("phones.jsonl", "w") as file:
        for utt in utterances:
            phones = " ".join(lexicon.get(word, ["?"])[0] for word in utt.text.split())
            row = {"source_text": phones, "text": utt.text, "split": utt.split, **utt.labels}
            print(json.dumps(row), file=file)


def run(name, arguments):
    """Train a recipe unless it has finished, and print its WER and speed with each search."""
    out, data = Path("runs", name), "phones.jsonl" if name == "text-input" else AN4
    budget = [] if "--epochs" in arguments else ["--epochs", options.epochs]
    if not (out / "report.html").exists():
        sonant("train", *arguments, *budget, "--out", out, "--threads", 1, "--quiet")
    for search in [] if name == "other" else [["--greedy"], [], *SEARCHES.get(name, ())]:
        result = evaluate(out, data, "--threads", 1, *search)
        bleu = f", BLEU {result['bleu']:.1f}" if name == "text-input" else ""
        speed = result["audio_seconds"] / result["decode_seconds"]
        print(f"{name} {' '.join(search)}: {with_interval(result)}{bleu}, {speed:.0f}×", flush=True)


print_hardware()
options.folder.mkdir(parents=True, exist_ok=True)
os.chdir(options.folder)
write_inputs()
if not Path("lm.sonant").exists():
    sonant("lm", "train", AN4, "--neural", "--out", "lm.sonant", "--epochs", 20, "--threads", 1)
for group in (PREREQUISITES, RUNS):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, group, group.values()))
