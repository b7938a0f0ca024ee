# Contrastive pretraining and then CTC fine-tuning, which begins with the encoder frozen.
extends: joint-cpc
stages:
  - share: 0.5
    tasks:
      unsupervised: {data: unlabelled, losses: {contrastive: 1}, augment: {specaugment: null}}
  - share: 0.02
    tasks:
      supervised: {freeze: [encoder]}
  - tasks:
      supervised: {freeze: []}
