"""The HTTP server: a FastAPI application, and the only package that knows FastAPI. Start with generate.py."""
