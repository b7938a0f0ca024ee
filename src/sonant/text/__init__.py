"""Text normalisation, tokenizers, pronunciation lexicons, G2P and error rates."""
