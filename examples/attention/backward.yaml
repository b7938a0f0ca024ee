# A second decoder writes from the end, and rescores the first. Try also: --search splice=true
extends: hybrid
model:
  heads:
    backward: {kind: attention, backward: true}
losses: {attention: 0.3, backward: 0.2}
