"""Compare phones with characters on 5 hours of LibriSpeech, with the same budget and LM text.

python benchmarks/pronunciations.py CMUDICT [--minutes 20] [--keep FOLDER]
"""

import argparse
import tempfile
import time
from pathlib import Path

from common import books, corpus, evaluate, print_hardware, sonant, with_interval

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("lexicon", help="such as cmudict-en-us.dict, from PocketSphinx")
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--keep", help="a folder for the two runs")
options = parser.parse_args()

print_hardware()
data, rates = corpus("librispeech"), {}
with tempfile.TemporaryDirectory() as scratch:
    for units, extra in {"phones": ["--lexicon", options.lexicon], "characters": []}.items():
        run, started = Path(options.keep or scratch, units), time.monotonic()
        budget = "--minutes", options.minutes
        sonant("train", data, "--preset=ctc", "--out", run, *budget, "--lm-text", books(), *extra)
        seconds, result = time.monotonic() - started, evaluate(run, data)
        rates[units] = result["wer"]
        print(f"{units}: {with_interval(result)}, trained in {seconds:.0f} s", flush=True)
print(f"{1 - rates['phones'] / rates['characters']:.1%} fewer errors with phones")
