# A text-to-text model. The data is a table with the columns source_text and text.
model:
  frontend: {kind: text, units: word}
  encoder: {kind: lstm, layers: 2}
  heads:
    attention: {kind: attention}
losses: {attention: 1}
optimizer: {kind: muon}
schedule: {kind: linear, hold: 40%, final: 0.01}
clip_norm: 2
validation: {metric: bleu}
