"""Using a trained model: transcription, streaming, forced alignment and decoder tuning."""
