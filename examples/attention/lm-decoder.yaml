# The decoder is initialised from a neural LM.
extends: hybrid
model:
  heads:
    attention: {init_lm: lm.sonant}
