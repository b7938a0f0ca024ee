# Minimum Bayes risk (MBR) fine-tuning, which lowers the expected word errors of a 4-best list.
extends: hybrid
init: {model: runs/hybrid}
objectives:
  risk: {kind: mbr}
losses: {risk: 1, attention: 0.01}  # CTC keeps training, since the search uses it.
optimizer: {lr: 0.001}
