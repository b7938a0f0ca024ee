"""`sonant distill`, which trains a small model on a large one's transcripts. Start at `api`."""
