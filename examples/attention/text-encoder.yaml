# The decoder also predicts each word's contextual embedding, from a pretrained text encoder.
extends: hybrid
model:
  heads:
    ctc: {units: word}
    attention:
      units: word
      embedding: {vectors: hf:sentence-transformers/all-MiniLM-L6-v2}
losses: {attention.embedding: 0.3}
