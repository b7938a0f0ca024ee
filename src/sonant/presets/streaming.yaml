# The lean encoder with CTC in 240 ms chunks, also trained on other sizes and whole utterances.
extends: ctc
model:
  frontend: {kind: logmel, normalise: running}
  decode: {chunk_seconds: 0.24}
chunk_seconds: [0.12, 0.24, 0.24, 0.48, 0]
