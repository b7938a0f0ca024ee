# The contrastive loss first, and then CTC alone, whose head learns for a while by itself.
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
