# β is 0.99997 to the power of the updates so far.
extends: accent-adversarial
model: {heads: {group: {reversal: {kind: flashlight, factor: 0.99997, every: 1}}}}
