# Teacher forcing falls from 1 to 0.7: the decoder more and more often reads its own last token.
extends: hybrid
model:
  heads:
    attention: {sampling: {kind: constant, value: 0.3, warmup: 100%}}
