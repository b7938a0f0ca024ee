# First-order MAML over accents, for weights that adapt to a new accent in a few updates.
extends: accent-joint
stages:
  - share: 0.8
  - update: {kind: meta, lr: 0.1, clip_norm: 5}
