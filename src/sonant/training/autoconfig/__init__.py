"""The plan, which chooses every setting that a recipe leaves out. Start at `resolve.resolve`."""
