"""Networks that are written as wav2letter's architecture files."""
