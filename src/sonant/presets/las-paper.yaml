# End-to-end-ASR-Pytorch's hybrid model at full size: VGG, five 512-unit BLSTMs and Adadelta.
model:
  frontend: {kind: mfsc, sample_rate: 16000, bins: 40, deltas: 2, normalise: bins}
  encoder:
    kind: lstm
    front: vgg
    front_channels: 64
    stride: 4
    layers: 5
    width: 512
    projection: 1024
    residual: false
    dropout: 0
  heads:
    attention:
      kind: attention
      smoothing: 0
      decoder:
        kind: lstm
        width: 512
        dropout: 0
        attention: {kind: location, width: 300, reach: 100}
    ctc: {kind: ctc}
  decode:
    search: {kind: joint, size: 20, ctc_weight: 0.3, neural_weight: 0.5, length_power: 1}
losses: {attention: 0.5, ctc: 0.5}
batch: {utterances: 16}
optimizer: {kind: adadelta, lr: 1, eps: 1.0e-8}
schedule: {kind: constant, warmup: 0}
clip_norm: 5
