# Cold fusion: the decoder is trained from the start with a frozen neural LM, through a gate.
extends: hybrid
model:
  heads:
    attention: {fusion: {lm: lm.sonant}}
