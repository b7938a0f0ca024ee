# Joint masked CPC and CTC at full size: wav2vec 2.0 Base, with a separate Adam for each loss.
model:
  frontend: {kind: convolutional, sample_rate: 16000}
  masking: {probability: 0.075, span: 10}
  encoder: {kind: wav2vec2, width: 768, layers: 12, heads: 12, dropout: 0.1}
  heads:
    ctc: {kind: ctc, normalise: root_target}
    contrastive: {kind: contrastive}
batch: {seconds: 85}
budget: {updates: 500000}
optimizer: {kind: adamw, lr: 5.0e-4, eps: 1.0e-6}
stages:
  - tasks:
      unsupervised:
        data: unlabelled
        losses: {contrastive: 1}
        schedule: {kind: linear, warmup: 20000, clock: run}
        clip_norm: 25
      supervised:
        losses: {ctc: 1}
        mask: {kind: constant, value: 0.025, delay: 20000, clock: run}
        optimizer: {lr: 2.5e-5}
        schedule: {kind: constant, warmup: 20000, clock: run}
        clip_norm: 1
