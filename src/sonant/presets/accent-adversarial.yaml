# Accent-balanced batches, and an adversarial accent classifier behind gradient reversal.
extends: accent-multitask
model: {heads: {group: {reversal: 0.5}}}
