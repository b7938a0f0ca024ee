# Every query is from --data target=DATA, so each group is learned for what it does for that.
# Give --valid some other speech of the target, or the source data will choose the model.
extends: accent-joint
stages:
  - update: meta
    tasks: {main: {query: target}}
