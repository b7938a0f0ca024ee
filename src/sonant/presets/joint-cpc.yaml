# CTC on the transcribed audio, in turn with a contrastive loss on --data unlabelled=FOLDER.
extends: ctc
model:
  encoder: {dropout: 0.05}
  masking: {probability: 0.12, span: 5}
  heads:
    contrastive: {kind: contrastive, width: 64}
augment:  # Few transcripts are heard many times over.
  specaugment: {time_masks_per_second: 3, frequency_share: 0.2, probability: 1}
stages:
  - tasks:
      unsupervised: {data: unlabelled, losses: {contrastive: 1}, augment: {specaugment: null}}
      supervised: {}
