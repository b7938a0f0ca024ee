"""Measure the peak memory of `sonant train` on the 5-hour LibriSpeech set (Unix only).

python benchmarks/memory.py [--minutes 5]
"""

import sys
import tempfile

from common import SONANT, corpus, evaluate, measured, print_hardware, with_interval

print_hardware()
with tempfile.TemporaryDirectory() as run:
    options = sys.argv[1:] or ["--minutes", 5]
    _, peak, _ = measured(
        *SONANT, "train", corpus("librispeech"), "--preset=ctc", "--out", run, *options
    )
    result = evaluate(run, corpus("librispeech"))
print(f"peak memory {peak:.2f} GB\n{with_interval(result)}, CER {result['cer']:.1f}%")
