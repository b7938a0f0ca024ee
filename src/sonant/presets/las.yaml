# Listen, Attend and Spell: VGG subsampling, bidirectional LSTMs, location-aware attention and CTC.
model:
  encoder: {kind: lstm, front: vgg, front_channels: 8, layers: 3}
  heads:
    attention: {kind: attention, units: char, decoder: {kind: lstm, attention: location}}
    ctc: {kind: ctc, units: char}
losses: {attention: 0.5, ctc: 0.5}
augment:
  speed: {}
  colour: {}
  specaugment: {}
  non_speech: {}
optimizer: {kind: muon}
schedule: {kind: linear, hold: 60%, final: 0.01}
clip_norm: 2
