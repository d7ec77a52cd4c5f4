"""Fetches a model's files from Hugging Face. Its client is slow to import, so import these modules only when needed."""
