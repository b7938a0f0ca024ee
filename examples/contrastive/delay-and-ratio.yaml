# CTC starts after a fifth of the run, and then takes one update in three, with light masking.
extends: joint-cpc
stages:
  - share: 0.2
    tasks:
      unsupervised: {data: unlabelled, losses: {contrastive: 1}, augment: {specaugment: null}}
  - tasks:
      unsupervised: {repeat: 2}
      supervised: {mask: 0.025}
