# CTC on the transcribed audio, in turn with a contrastive loss on --data unlabelled=FOLDER.
extends: ctc
model:
  masking: {probability: 0.12, span: 5}
  heads:
    contrastive: {kind: contrastive, width: 64}
stages:
  - tasks:
      unsupervised: {data: unlabelled, losses: {contrastive: 1}, augment: {specaugment: null}}
      supervised: {}
