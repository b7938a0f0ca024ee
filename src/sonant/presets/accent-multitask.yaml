# The same, while a classifier teaches the encoder to tell the accents apart.
extends: accent-joint
model: {heads: {group: {kind: classifier, tap: middle}}}
losses: {group: 0.1}
