# The classifier has an optimiser and a rate of its own.
extends: accent-multitask
groups:
  - match: [heads.group]
    optimizer: {kind: adam, lr: 5.0e-6}
