"""The recipe: its schema, and loading it from presets, files and overrides."""
