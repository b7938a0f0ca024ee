# Knowledge distillation from a neural LM into the decoder.
extends: hybrid
objectives:
  taught: {kind: distillation, teacher: lm.sonant}
losses: {attention: 0.45, taught: 0.05}
