# A Transformer decoder, in place of the LSTM.
extends: hybrid
model:
  heads:
    attention: {decoder: {kind: transformer}}
