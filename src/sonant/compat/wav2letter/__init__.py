"""Running wav2letter's own files, by writing the recipe that they amount to."""
