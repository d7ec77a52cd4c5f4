"""The client-facing APIs. Each decodes its body to the one request, and encodes the same events. Start with base.py."""
