# The decoder also predicts each word's embedding, and learns how much to rely on it in decoding.
extends: hybrid
model:
  heads:
    ctc: {units: word}
    attention:
      units: word
      embedding:
        vectors: words.vec
        unit_length: true
        share: 0.3
        share_is: learned
        sharpness: 10
        sharpness_is: learned
losses: {attention.embedding: 0.3}
