# Semi-supervised: train, label --data unlabelled=FOLDER with that model, and train on both.
extends: ctc
objectives:
  self_training: {kind: self_training}
schedule: {clock: stage}  # The model that labels has finished its own learning rate schedule.
stages:
  - share: 0.4
  - tasks:
      main: {}
      self_training:
        data: unlabelled
        losses: {self_training: 1}
        repeat: 2
