# The accent paper's MAML at full size: VGG subsampling, a 512-wide Transformer and a meta-test.
group_by: accent
model:
  frontend: {kind: power, sample_rate: 16000, window_seconds: 0.02}
  encoder:
    {kind: transformer, front: vgg, front_channels: 64, stride: 4, width: 512, layers: 2, heads: 8}
  heads:
    attention: {kind: attention, decoder: {kind: transformer, width: 512, layers: 4, heads: 8}}
losses: {attention: 1}
batch: {groups: 100, per_group: 12}
optimizer: {kind: adam, lr: 1.0e-4}
schedule: {kind: constant, warmup: 0}
stages:
  - update: {kind: meta, lr: 1.0e-4}
validation: {meta_test: {}, metric: cer, patience: 10}
