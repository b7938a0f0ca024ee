"""The tools behind the `sonant data` commands."""
