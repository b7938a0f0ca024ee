# Hybrid CTC/attention: the lean encoder with CTC and an attention decoder, decoded jointly.
extends: ctc
model:
  heads:
    attention: {kind: attention, units: char}
  decode: {head: attention}
losses: {attention: 0.5, ctc: 0.35, intermediate: 0.15}
