"""Passes a request for one of an engine's other routes on to it, and its response back. Start with endpoint.py."""
