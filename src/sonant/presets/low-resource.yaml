# For up to 20 hours of any language: a small new encoder over the frozen w2v-BERT 2.0.
# `sonant train` chooses this by itself when it suits the data and the budget. Noise, and the
# smoothing loss, keep the new layers from overfitting.
extends: ctc
init: {model: "hf:facebook/w2v-bert-2.0@da985ba0987f70aaeb84a80f2851cfac8c697a7b"}
model:
  encoder: {layers: 16, average: [12, 13, 14, 15, 16], standardise: true, noise: 1.6, top: lean}
  heads: {intermediate: null}
losses: {ctc: 1, ctc.smoothing: 0.1, intermediate: null}
augment: {colour: null, specaugment: null}
schedule: {hold: 30%}
