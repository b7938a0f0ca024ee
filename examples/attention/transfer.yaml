# The encoder comes from a model of other speech, and its lowest parts stay as they are.
extends: hybrid
init: {model: runs/other, parts: [encoder]}
freeze: [encoder.front, encoder.layer1]
