# The lean encoder with CTC and an attention decoder, which search together.
extends: ctc
model:
  heads:
    attention: {kind: attention, units: char}
  decode: {head: attention}
losses: {attention: 0.3, ctc: 0.5, intermediate: 0.2}
