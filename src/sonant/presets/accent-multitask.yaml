# Equal shares of each accent, and a classifier that teaches the encoder to tell them apart.
extends: accent-joint
model: {heads: {group: {kind: classifier, tap: middle}}}
losses: {group: 0.1}
