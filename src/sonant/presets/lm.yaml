# An LSTM language model, which is trained on text. See sonant lm train --neural.
model:
  frontend: {kind: text, symbols: [], width: 1}
  encoder: none
  heads:
    lm: {kind: lm, units: char, decoder: lstm}
losses: {lm: 1}
optimizer: {kind: muon}
schedule: {kind: linear, hold: 40%, final: 0.01}
clip_norm: 2
validation: {metric: loss, train_sample: 0}
