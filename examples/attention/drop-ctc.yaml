# CTC helps the encoder to start, and then leaves both training and the search.
extends: hybrid
stages:
  - share: 0.5
  - tasks:
      main: {losses: {attention: 1}}
