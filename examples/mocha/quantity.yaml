# Quantity loss only: with no reference boundaries, the attention learns to stop once per token.
extends: mocha
model: {heads: {attention: {boundaries: null}}}
losses: {attention.latency: null}
