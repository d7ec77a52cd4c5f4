"""Chat templates: loads one, probes what it can print, adapts a conversation to it, and renders the prompt."""
