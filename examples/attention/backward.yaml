# A second, right-to-left decoder rescores the hypotheses of the first.
# You can also try --search splice=true.
extends: hybrid
model:
  heads:
    backward: {kind: attention, backward: true}
losses: {attention: 0.3, backward: 0.2}
