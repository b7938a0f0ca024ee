# A Transformer encoder with character CTC. It has no convolutions, so it needs the most data.
extends: ctc
model:
  encoder: {kind: transformer}
