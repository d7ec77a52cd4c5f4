"""The types that the layers pass to one another. Nothing here does I/O or knows a wire format."""
