"""The plan, which chooses every setting that a recipe leaves open."""
