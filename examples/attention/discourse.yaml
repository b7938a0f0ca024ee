# The decoder goes on from each of a speaker's utterances into the next.
extends: hybrid
model:
  heads:
    attention: {conversation: speaker}
