# Scheduled sampling: teacher forcing falls from 1 to 0.7, so the decoder is fed its own previous
# token more and more often.
extends: hybrid
model:
  heads:
    attention: {sampling: {kind: constant, value: 0.3, warmup: 100%}}
