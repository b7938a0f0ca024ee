# A Conformer encoder with character CTC.
extends: ctc
model:
  encoder: {kind: conformer}
