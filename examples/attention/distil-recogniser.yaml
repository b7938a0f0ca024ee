# Knowledge distillation from a better recogniser, whose soft targets replace label smoothing.
extends: hybrid
model:
  heads:
    attention: {smoothing: 0}
objectives:
  taught: {kind: distillation, teacher: runs/teacher}
losses: {attention: 0.45, taught: 0.05}
