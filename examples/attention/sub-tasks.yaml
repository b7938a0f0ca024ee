# Hierarchical multi-task learning: a lower layer predicts words, with its own CTC and decoder.
extends: hybrid
model:
  heads:
    word_ctc: {kind: ctc, units: word, tap: middle}
    word_attention: {kind: attention, units: word, tap: middle}
losses: {attention: 0.35, intermediate: 0.1, word_ctc: 0.1, word_attention: 0.1}
