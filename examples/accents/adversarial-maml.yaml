# The accent loss joins each query's. For the multi-task loss, extend accent-multitask.
extends: accent-adversarial
stages:
  - update: meta
