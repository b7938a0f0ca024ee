# The decoder starts as a copy of a neural LM.
extends: hybrid
model:
  heads:
    attention: {init_lm: lm.sonant}
