"""One trainer, driven by recipes."""
