# Convolutional subsampling and then projected GRUs, the second of which halves the frame rate.
extends: hybrid
model:
  encoder: {kind: gru, front: convolutional, layers: 3, projection: 128, pyramid: [2], stride: 4}
