# The decoder learns from the start to hear a frozen neural LM through a gate.
extends: hybrid
model:
  heads:
    attention: {fusion: {lm: lm.sonant}}
