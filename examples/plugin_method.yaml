# Trains the components of plugin_method.py. The head's own search is tuned after training.
model:
  frontend: {kind: example-bands}
  encoder: {kind: lean}
  heads:
    main: {kind: example-mlp-ctc}
losses: {main: 1}
stages:
  - update: example-centralised
validation: {metric: confidence}
optimizer: {kind: muon}
schedule: {kind: linear, hold: 60%, final: 0.01}
clip_norm: 2
