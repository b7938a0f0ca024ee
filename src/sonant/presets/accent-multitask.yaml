# Accent-balanced batches, and an auxiliary classifier that learns to tell the accents apart.
extends: accent-joint
model: {heads: {group: {kind: classifier, tap: middle}}}
losses: {group: 0.1}
