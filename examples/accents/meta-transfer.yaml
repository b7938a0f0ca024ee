# Every query is from --data target=DATA, so each group is learned for what it does for that.
extends: accent-joint
stages:
  - update: meta
    tasks: {main: {query: target}}
