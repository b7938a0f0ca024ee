"""Adapting a trained model to new speech, and measuring how well it adapts."""
