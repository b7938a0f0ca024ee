# In place of the latency loss, the attention may not stop long after CTC has emitted a token.
# Give --init a run of quantity.yaml, because from scratch it only learns to stop at once.
extends: mocha
model: {heads: {attention: {boundaries: {max_delay_seconds: 0.24}}}}
losses: {attention.latency: null}
