# Four heads of scaled dot-product attention, in place of one that is aware of location.
extends: hybrid
model:
  heads:
    attention: {decoder: {kind: lstm, attention: {kind: dot, heads: 4}}}
