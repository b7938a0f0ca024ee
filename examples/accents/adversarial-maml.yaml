# MAML, with the adversarial accent loss added to the loss of each query batch.
# For the multi-task loss, extend accent-multitask instead.
extends: accent-adversarial
stages:
  - update: meta
