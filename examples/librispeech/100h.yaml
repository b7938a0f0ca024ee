# LibriSpeech's train-clean-100, for one GPU or a few. It has not yet been run at that size.
#   sonant train LibriSpeech:train-clean-100 --valid LibriSpeech:dev-clean --config 100h.yaml
extends: hybrid
model:
  frontend: {bins: 80}
  encoder: {kind: conformer, width: 256, layers: 12, heads: 4, stride: 4, dropout: 0.1}
  heads:
    ctc: {units: &units {kind: subword, size: 500}}
    intermediate: {units: *units}
    attention: {units: *units, decoder: {kind: transformer, width: 256, layers: 4}}
batch: {seconds: 400}
augment:
  speed: {tempo: 0.1, pitch: 0.1}
  specaugment: {probability: 1, frequency_share: 0.3}
schedule: {warmup: 2000}
budget: {epochs: 70}
validation: {every: 2 epochs, max_utterances: 1000}
checkpoints: {top: 5, average: top}
