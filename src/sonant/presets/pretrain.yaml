# Learning from audio alone, by telling hidden frames apart. Go on from it with --init.
extends: ctc
model:
  masking: {probability: 0.12, span: 5}
  heads:
    ctc: null
    intermediate: null
    contrastive: {kind: contrastive, width: 64}
losses: {contrastive: 1, ctc: null, intermediate: null}
augment: {specaugment: null}
