# Each head gets its own forward pass and update on every batch, from the lowest head up.
extends: hybrid
stages:
  - tasks:
      lower: {losses: {intermediate: 1}}
      ctc: {losses: {ctc: 1}, batch_of: lower}
      attention: {losses: {attention: 1}, batch_of: lower}
