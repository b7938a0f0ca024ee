# Semi-supervised: CTC updates alternate with a contrastive loss on --data unlabelled=FOLDER.
extends: ctc
model:
  encoder: {dropout: 0.05}
  masking: {probability: 0.12, span: 5}
  heads:
    contrastive: {kind: contrastive, width: 64}
augment:  # The few transcribed utterances are repeated often, so they are masked more.
  specaugment: {time_masks_per_second: 3, frequency_share: 0.2, probability: 1}
stages:
  - tasks:
      unsupervised:  # Speed perturbation slows the contrastive task down, and raises the WER.
        data: unlabelled
        losses: {contrastive: 1}
        augment: {specaugment: null, speed: null}
      supervised: {}
