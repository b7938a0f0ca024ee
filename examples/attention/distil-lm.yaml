# The decoder also learns from a neural LM.
extends: hybrid
objectives:
  taught: {kind: distillation, teacher: lm.sonant}
losses: {attention: 0.27, taught: 0.03}
