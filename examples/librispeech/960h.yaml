# All of LibriSpeech, for about eight GPUs. It has not yet been run at that size.
#   sonant train LibriSpeech --valid LibriSpeech:dev-clean --config 960h.yaml --workers 8
extends: 100h.yaml
model:
  encoder: {width: 512, heads: 8}
  heads:
    ctc: {units: &units {kind: subword, size: 2000}}
    intermediate: {units: *units}
    attention: {units: *units, decoder: {width: 512, layers: 6}}
batch: {seconds: 3200}
schedule: {warmup: 3000}
budget: {epochs: 50}
validation: {every: 1 epoch}
