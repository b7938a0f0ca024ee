# Deep fusion: the LM's gate is added to a trained model, and only it and the output layer learn.
extends: cold-fusion.yaml
init: {model: runs/hybrid}
losses: {attention: 1, ctc: null, intermediate: null}
freeze: [encoder, heads.attention.decoder]
