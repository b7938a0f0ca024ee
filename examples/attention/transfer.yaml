# Transfer learning: the encoder comes from another model, and its lowest layers are frozen.
extends: hybrid
init: {model: runs/other, parts: [encoder]}
freeze: [encoder.front, encoder.layer1]
