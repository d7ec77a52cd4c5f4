"""An OpenAI-compatible gateway in front of a raw-text engine. It has no public Python API: use the command."""
