# Meta-transfer learning: every query batch comes from --data target=DATA, so each group is
# learned for how much it helps the target. Give --valid other speech from the target, or the
# source data will select the model.
extends: accent-joint
stages:
  - update: meta
    tasks: {main: {query: target}}
