# wav2letter: a gated ConvNet with the ASG criterion, warmed up on linear segmentations (LinSeg).
model:
  frontend: {kind: mfsc, normalise: bins}
  encoder: {kind: gated}
  heads:
    asg: {kind: asg, units: char, replabels: 2}
losses: {asg: 1}
augment:
  speed: {}
  colour: {}
  specaugment: {}
  non_speech: {}
optimizer: {kind: muon}
groups:
  - match: [heads.asg.criterion.transitions]
    optimizer: {kind: adam, lr: 0.01}
schedule: {kind: linear, hold: 60%, final: 0.01}
clip_norm: 2
stages:
  - share: 0.02
    tasks:
      main: {losses: {asg.linseg: 1}}
  - share: 0.03
    tasks:
      main: {losses: {asg.aligned: 1}}
  - tasks:
      main: {losses: {asg: 1}}
