"""Writes small GGUF files."""

import struct

_NUMBERS = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}
TOKENS = {"<s>": 3, "</s>": 3, "<|vision_start|>": 3, "<think>": 4, "wörd": 1}  # control, user-defined and normal


def encoded(value):
    """A value's GGUF type, and its bytes."""
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return 8, struct.pack("<Q", len(data)) + data
    if isinstance(value, list):
        items = [encoded(item) for item in value]
        return 9, struct.pack("<IQ", items[0][0] if items else 8, len(items)) + b"".join(data for _, data in items)
    kind, code = _NUMBERS[type(value)]
    return kind, struct.pack(f"<{code}", value)


def gguf_file(template="{{ 'from GGUF' }}", more=None):
    """A model's metadata, with no tensors after it. An entry that is None is left out."""
    entries = {
        "general.architecture": "llama",
        "llama.context_length": 8192,
        "tokenizer.ggml.tokens": list(TOKENS),
        "tokenizer.ggml.token_type": list(TOKENS.values()),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": template,
    } | (more or {})
    values = {key: encoded(value) for key, value in entries.items() if value is not None}
    body = b"".join(encoded(key)[1] + struct.pack("<I", kind) + data for key, (kind, data) in values.items())
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(values)) + body
