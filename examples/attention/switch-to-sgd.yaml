# The last quarter of training uses plain SGD, whose learning rate halves in each epoch.
extends: hybrid
stages:
  - share: 0.75
  - tasks:
      main:
        optimizer: {kind: sgd, lr: 0.05}
        schedule: {kind: epoch_decay, factor: 0.5, clock: stage}
