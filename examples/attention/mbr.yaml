# A trained model goes on to lower the expected word errors of its own four best hypotheses.
extends: hybrid
init: {model: runs/hybrid}
objectives:
  risk: {kind: mbr}
losses: {risk: 1, attention: 0.01}  # CTC goes on too, so that it stays fit for the search.
optimizer: {lr: 0.001}
