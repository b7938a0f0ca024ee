# The classifier learns on detached features, and the encoder is pushed to leave it unsure.
extends: accent-multitask
losses: {group: null, group.detached: 0.1, group.confusion: 0.05}
