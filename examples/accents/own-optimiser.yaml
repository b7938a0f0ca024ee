# The classifier has its own optimiser and learning rate.
extends: accent-multitask
groups:
  - match: [heads.group]
    optimizer: {kind: adam, lr: 5.0e-6}
