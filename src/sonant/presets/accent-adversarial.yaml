# The same, but the classifier's gradient is reversed, so that the encoder hides the accent.
extends: accent-multitask
model: {heads: {group: {reversal: 0.5}}}
