"""Turning a file's bytes into samples, and finding where they are damaged."""
