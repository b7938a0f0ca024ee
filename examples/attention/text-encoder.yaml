# The decoder also predicts what a text encoder makes of each word in its sentence.
extends: hybrid
model:
  heads:
    ctc: {units: word}
    attention:
      units: word
      embedding: {vectors: hf:sentence-transformers/all-MiniLM-L6-v2}
losses: {attention.embedding: 0.3}
