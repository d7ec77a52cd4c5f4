"""Infers a format from what a chat template prints: by trying the built-in ones, or by learning a new one."""
