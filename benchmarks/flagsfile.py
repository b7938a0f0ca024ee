"""Train on AN4 from wav2letter's lists, tokens, lexicon, architecture file and flagsfile."""

import string
import tempfile
import time
from pathlib import Path

from common import corpus, evaluate, print_hardware, sonant, with_interval

from sonant.corpus.holdout import hold_out
from sonant.corpus.reader import read_corpus

ARCH = """V -1 1 NFEAT 0
WN 3 C NFEAT 160 7 3 -1
GLU 2
RES 3 1 4
WN 3 C 80 160 7 1 -1
GLU 2
DO 0.1
SKIP 0 4
RO 2 0 3 1
WN 0 L 80 NLABEL
"""
FLAGS = """--train=train.lst --valid=dev:dev.lst --tokens=tokens.txt --lexicon=lexicon.txt
--arch=network.arch --criterion=asg --replabel=2 --surround=| --linseg=20 --transdiag=4
--lr=0.3 --lrcrit=0.003 --momentum=0.8 --maxgradnorm=0.2 --onorm=target --sqnorm=true --lrcosine
--mfsc=true --filterbanks=40 --batchsize=4 --iter=7000 --reportiters=1000 --nthread=6"""

print_hardware()
with tempfile.TemporaryDirectory() as scratch:
    folder, data = Path(scratch), corpus("an4")
    split = hold_out(read_corpus(data, "train").utterances)
    train, dev = split.training, split.validation
    texts = {utt.id: utt.text.replace("<s>", "").replace("</s>", "") for utt in train + dev}
    words = sorted(set(" ".join(texts.values()).split()))
    files = {
        "network.arch": ARCH.splitlines(),
        "train.cfg": FLAGS.split(),
        "tokens.txt": ["|", *string.ascii_uppercase],
        "lexicon.txt": [f"{word}\t{' '.join(word)} |" for word in words],
    }
    for name, part in (("train.lst", train), ("dev.lst", dev)):
        files[name] = [f"{utt.id} {utt.audio} 0 {texts[utt.id]}" for utt in part]
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines))
    started, run = time.monotonic(), folder / "run"
    sonant("train", "--flagsfile", folder / "train.cfg", "--out", run, "--threads", 1)
    seconds = time.monotonic() - started
    greedy, tuned = (with_interval(evaluate(run, data, *flags)) for flags in (["--greedy"], []))
    print(f"{seconds:.0f} s: greedy {greedy}; with its LM {tuned}")
