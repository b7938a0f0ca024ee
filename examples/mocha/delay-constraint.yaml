# In place of the latency loss, the attention cannot stop long after CTC has written a token.
# Give it --init a run of quantity.yaml: from scratch, it only learns to stop at once.
extends: mocha
model: {heads: {attention: {boundaries: {max_delay_seconds: 0.24}}}}
losses: {attention.latency: null}
