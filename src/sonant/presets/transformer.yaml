# A Transformer encoder with character CTC. With no convolutions, it needs the most data.
extends: ctc
model:
  encoder: {kind: transformer}
