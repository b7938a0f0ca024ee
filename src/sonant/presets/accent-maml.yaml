# First-order MAML over the accents: weights from which a few updates learn a new one.
extends: accent-joint
stages:
  - share: 0.6
  - update: {kind: meta, lr: 0.03, clip_norm: 5}
