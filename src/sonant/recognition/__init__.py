"""Using a trained model: its file, transcription and scoring."""
