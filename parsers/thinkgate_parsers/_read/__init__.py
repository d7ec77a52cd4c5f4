"""Reads a model's text as it arrives, by its format's description."""
