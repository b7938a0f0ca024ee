# The streaming encoder with monotonic chunkwise attention (MoChA), synchronised to CTC's timing.
extends: streaming
model:
  heads:
    attention:
      kind: attention
      units: char
      decoder: {kind: lstm, attention: {kind: mocha, offset: -2, noise: 2}}
      boundaries: {head: ctc}
  decode: {head: attention}
losses:
  {attention: 0.5, attention.latency: 0.01, attention.quantity: 0.5, ctc: 0.35, intermediate: 0.15}
chunk_seconds: null
