# CTC waits for a fifth of the run, then takes one update in three, with a few frames hidden.
extends: joint-cpc
stages:
  - share: 0.2
    tasks:
      unsupervised: {data: unlabelled, losses: {contrastive: 1}, augment: {specaugment: null}}
  - tasks:
      unsupervised: {repeat: 2}
      supervised: {mask: 0.025}
