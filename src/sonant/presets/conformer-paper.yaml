# neural_sp's large LibriSpeech model: a 12 × 512 Conformer with an LSTM decoder and CTC.
# It subsamples to 80 ms frames before the first layer, whereas the original subsamples in stages.
model:
  frontend: {kind: logmel, sample_rate: 16000, bins: 80}
  encoder:
    kind: conformer
    front: convolutional
    front_channels: 32
    stride: 8
    layers: 12
    width: 512
    heads: 8
    dropout: 0.1
  heads:
    attention:
      kind: attention
      units: {kind: subword, size: 10000, algorithm: bpe}
      sampling: 0.2
      feed: argmax
      decoder:
        kind: lstm
        width: 1024
        attention: {kind: location, width: 512, reach: 100, temperature: 1}
    ctc: {kind: ctc, units: {kind: subword, size: 10000, algorithm: bpe}}
losses: {attention: 0.7, ctc: 0.27, ctc.smoothing: 0.03}
batch: {seconds: 100}
accumulate: 32
augment:
  specaugment:
    probability: 1
    frequency_share: 0.34
    time_masks: 2
    time_masks_per_second: 0
    time_seconds: 1
    time_share: 1
optimizer: {kind: adam, lr: 5, weight_decay: 1.0e-6}
schedule: {kind: noam, warmup: 25000, cap: 0.05}
clip_norm: 5
budget: {epochs: 30}
validation: {every: 1 epoch, patience: 5}
checkpoints: {top: 10, average: top}
