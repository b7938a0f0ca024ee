# Self-supervised pretraining on audio alone, by a masked contrastive loss. Fine-tune with --init.
extends: ctc
model:
  masking: {probability: 0.12, span: 5}
  heads:
    ctc: null
    intermediate: null
    contrastive: {kind: contrastive, width: 64}
losses: {contrastive: 1, ctc: null, intermediate: null}
augment: {specaugment: null}
