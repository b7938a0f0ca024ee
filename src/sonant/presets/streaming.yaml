# The lean encoder with CTC, in chunks of 240 ms. It also learns other chunks, and whole utterances.
extends: ctc
model:
  frontend: {kind: logmel, normalise: running}
  decode: {chunk_seconds: 0.24}
chunk_seconds: [0.12, 0.24, 0.24, 0.48, 0]
