"""Loads a chat template, probes its habits, fits a conversation to it and renders the prompt."""
