# Scaled dot-product attention with four heads, in place of location-aware attention.
extends: hybrid
model:
  heads:
    attention: {decoder: {kind: lstm, attention: {kind: dot, heads: 4}}}
