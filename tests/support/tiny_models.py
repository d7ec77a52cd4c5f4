"""Writes models of a few megabytes that llama-server caches as it does real ones, and that always give one reply.

Every layer's weights are zero, so the next token follows from the last alone. The reply's pieces are added to a real
vocabulary as tokens. Each leads to the next, the last to the end token, and any other token to the first.
"""

import struct
from pathlib import Path

import numpy

from thinkgate.sources.gguf import read_metadata

from .gguf import encoded

_WIDTH = 64
_ALIGNMENT = 32
_USER_DEFINED = 4  # a token's type
_VECTOR, _SQUARE = (_WIDTH,), (_WIDTH, _WIDTH)
_EVERY_LAYER = {"attn_norm": _VECTOR, "ffn_norm": _VECTOR, "ffn_gate": _SQUARE, "ffn_up": _SQUARE, "ffn_down": _SQUARE}
_ATTENTION = _EVERY_LAYER | dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), _SQUARE)
_NORMED = _ATTENTION | dict.fromkeys(("attn_q_norm", "attn_k_norm"), _VECTOR)
_SLIDING = _NORMED | dict.fromkeys(("post_attention_norm", "post_ffw_norm"), _VECTOR)
_RECURRENT = _EVERY_LAYER | {
    "shortconv.conv": (_WIDTH, 3),
    "shortconv.in_proj": (3 * _WIDTH, _WIDTH),
    "shortconv.out_proj": _SQUARE,
}
# Each kind's architecture, its own settings, its layers and the name of its last norm
KINDS = {
    "hybrid": (
        "lfm2",
        {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3},
        [_RECURRENT, _NORMED],
        "token_embd_norm",
    ),
    "window": ("gemma3", {"attention.sliding_window": 128}, [_SLIDING] * 6, "output_norm"),
    "full": ("llama", {}, [_ATTENTION], "output_norm"),
}


def write_tiny_model(path, kind, vocabulary, template, pieces):
    """`vocabulary` is any GGUF file with a byte-level tokenizer. There may be up to 63 pieces, all different."""
    architecture, own_settings, layers, last_norm = KINDS[kind]
    with Path(vocabulary).open("rb") as file:
        entries = {key: value for key, value in read_metadata(file, "").items() if key.startswith("tokenizer.ggml.")}
    first = len(entries["tokenizer.ggml.tokens"])
    entries["tokenizer.ggml.tokens"] += pieces
    types = entries.pop("tokenizer.ggml.token_type") + [_USER_DEFINED] * len(pieces)
    settings = {
        "context_length": 32768,
        "block_count": len(layers),
        "embedding_length": _WIDTH,
        "feed_forward_length": _WIDTH,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | own_settings
    entries |= {f"{architecture}.{key}": value for key, value in settings.items()}
    entries |= {"general.architecture": architecture, "tokenizer.chat_template": template}
    values = {key: encoded(value) for key, value in entries.items()}
    values["tokenizer.ggml.token_type"] = 9, struct.pack(f"<IQ{len(types)}i", 5, len(types), *types)  # signed

    # A token's embedding is its place in the reply, which is 0 outside it.
    places = numpy.eye(_WIDTH)[[0] * first + [*range(1, len(pieces) + 1)]]
    followers = numpy.zeros_like(places)
    for place, token in enumerate([*range(first, len(types)), entries["tokenizer.ggml.eos_token_id"]]):
        followers[token, place] = 10
    tensors = {"token_embd": places, "output": followers, last_norm: numpy.ones(_WIDTH)}
    for number, layer in enumerate(layers):
        tensors |= {f"blk.{number}.{name}": numpy.zeros(shape) for name, shape in layer.items()}
    Path(path).write_bytes(_file(values, tensors))


def _file(values, tensors):
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values))
    head += b"".join(encoded(key)[1] + struct.pack("<I", kind) + data for key, (kind, data) in values.items())
    weights = b""
    for name, tensor in tensors.items():
        head += encoded(f"{name}.weight")[1]
        head += struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *reversed(tensor.shape), 0, len(weights))
        weights += tensor.astype("<f4").tobytes()  # Every tensor's size keeps the next one aligned.
    return head + bytes(-len(head) % _ALIGNMENT) + weights
