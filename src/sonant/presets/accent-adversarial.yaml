# Equal shares of each accent, and a reversed classifier, so that the encoder hides the accent.
extends: accent-multitask
model: {heads: {group: {reversal: 0.5}}}
