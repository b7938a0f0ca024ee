# Both tasks also train a classifier of a label, which both corpora must have.
extends: joint-cpc
model: {heads: {category: {kind: classifier, label: speaker}}}
stages:
  - tasks:
      unsupervised:
        {data: unlabelled, losses: {contrastive: 1, category: 0.5}, augment: {specaugment: null}}
      supervised: {losses: {ctc: 0.7, intermediate: 0.3, category: 0.5}}
