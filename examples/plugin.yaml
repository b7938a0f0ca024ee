# Trains the components of plugin.py.
extends: ctc
model:
  encoder: {kind: example-gru, layers: 2}
  heads:
    count: {kind: example-word-count}
objectives:
  smooth: {kind: example-smoothness, tap: middle}
losses: {count: 0.1, smooth: 0.01}
