# Discourse-aware decoding: the decoder carries its state from each utterance of a speaker to
# the next.
extends: hybrid
model:
  heads:
    attention: {conversation: speaker}
