# A confusion loss: the classifier learns on detached features, and the encoder learns to make
# its predictions uniform.
extends: accent-multitask
losses: {group: null, group.detached: 0.1, group.confusion: 0.05}
