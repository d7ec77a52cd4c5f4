"""Talks to raw-text engines: one transport, one stream reader, and one small module for each engine."""
