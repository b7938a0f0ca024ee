# The gradient reversal's weight β decays, as 0.99997 to the power of the number of updates.
extends: accent-adversarial
model: {heads: {group: {reversal: {kind: flashlight, factor: 0.99997, every: 1}}}}
