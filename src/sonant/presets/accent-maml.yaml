# First-order MAML over the accents: weights from which a few updates learn a new one.
extends: accent-joint
stages:
  - share: 0.8
  - update: {kind: meta, lr: 0.1, clip_norm: 5}
