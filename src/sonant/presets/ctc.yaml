# From scratch: the lean encoder with character CTC, and an intermediate CTC loss halfway up.
# The frontend, model size, batch size, learning rate and regularisation are left out, so that
# they are planned from the data and the budget.
model:
  encoder: {kind: lean}
  heads:
    ctc: {kind: ctc, units: char}
    intermediate: {kind: ctc, units: char, tap: middle}
losses: {ctc: 0.7, intermediate: 0.3}
augment:
  speed: {}
  colour: {}
  specaugment: {}
  non_speech: {}
optimizer: {kind: muon}
schedule: {kind: linear, hold: 60%, final: 0.01}
clip_norm: 2
