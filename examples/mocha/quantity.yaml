# No boundaries: the attention is only asked to stop once for each token.
extends: mocha
model: {heads: {attention: {boundaries: null}}}
losses: {attention.latency: null}
