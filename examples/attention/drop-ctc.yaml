# CTC helps the encoder in the first half, and is then dropped from training and from the search.
extends: hybrid
stages:
  - share: 0.5
  - tasks:
      main: {losses: {attention: 1}}
