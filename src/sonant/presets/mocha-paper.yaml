# neural_sp's MoChA at full size: five latency-controlled BLSTMs, and CTC-synchronous training.
model:
  frontend: {kind: logmel, sample_rate: 16000, bins: 80, normalise: running}
  encoder:
    kind: lstm
    front: vgg
    front_channels: 32
    stride: 4
    layers: 5
    width: 512
    future: 10
    residual: false
    dropout: 0.4
  heads:
    attention:
      kind: attention
      decoder: {kind: lstm, width: 1024, dropout: 0.4, attention: {kind: mocha, width: 512}}
      boundaries: {head: ctc}
    ctc: {kind: ctc}
  decode:
    chunk_seconds: 0.4
    search: {kind: joint, size: 10, ctc_weight: 0, length_power: 1}
losses: {attention: 0.7, attention.latency: 1, ctc: 0.3}
batch: {utterances: 20}
optimizer: {kind: adam, lr: 0.001}
schedule: {kind: epoch_decay, start_epoch: 10, factor: 0.85, warmup: 4000}
clip_norm: 5
