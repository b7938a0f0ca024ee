# wav2letter's LibriSpeech model as published: 17 gated convolutions, 208M parameters, plain SGD.
model:
  frontend: {kind: mfsc, sample_rate: 16000, bins: 40}
  encoder:
    kind: gated
    layers: 18  # The last layer has a kernel of one frame.
    width: 200
    width_growth: 1.1
    kernel: 13
    kernel_growth: 1
    dropout: 0.2
    dropout_growth: 1.07
    stride: 1
  heads:
    asg: {kind: asg, units: char, replabels: 2, diagonal: 4, normalise: root_target}
losses: {asg: 1}
batch: {utterances: 4}
optimizer: {kind: sgd, lr: 0.6, momentum: 0.8}
groups:
  - match: [heads.asg.criterion.transitions]
    optimizer: {lr: 0.006, momentum: 0}
schedule: {kind: constant, warmup: 0}
clip_norm: 0.2
stages:
  - updates: 1
    tasks:
      linseg: {losses: {asg.linseg: 1}}
  - tasks:
      main: {}
