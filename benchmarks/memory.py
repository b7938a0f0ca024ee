"""Peak resident memory of a whole training command on the 5-hour LibriSpeech set (Unix only).

python benchmarks/memory.py [--minutes 5]
"""

import resource
import sys
import tempfile

from common import corpus, evaluate, print_hardware, sonant

print_hardware()
with tempfile.TemporaryDirectory() as run:
    sonant("train", corpus("librispeech"), "--out", run, *(sys.argv[1:] or ["--minutes", 5]))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    result = evaluate(run, corpus("librispeech"))
print(f"peak memory {peak * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f} GB")
print(
    "WER {wer:.1f}% ({wer_interval[0]:.1f} to {wer_interval[1]:.1f}), CER {cer:.1f}%".format(
        **result
    )
)
