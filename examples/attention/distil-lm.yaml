# The decoder also learns from a neural LM.
extends: hybrid
objectives:
  taught: {kind: distillation, teacher: lm.sonant}
losses: {attention: 0.45, taught: 0.05}
