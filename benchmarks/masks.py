"""What the grammar of a call costs an engine, with a real vocabulary, beside the engine's own grammar.

    python -m benchmarks.masks                       xgrammar, in every format
    python -m benchmarks.masks GGUF [TEMPLATE ...]   llama.cpp, with the model's own template or with these

The second needs llama-server on the PATH, and its libllama.so in the `lib` folder beside its own.
"""

import ctypes
import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import httpx
import numpy
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.compiler import compile_for, load_xgrammar
from tests.support.prompts import profile_of
from tests.support.servers import free_port, llama_server
from thinkgate_parsers._format.description import builtin_formats
from thinkgate_parsers._format.writer import call_opening, write_calls
from thinkgate_parsers.integration import GrammarForm, Place, Signature, calls_grammar

_ROUNDS = 5
_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_SEARCH = {
    "pattern": _STRING | {"minLength": 1},
    "path": _STRING,
    "mode": {"enum": ["content", "files", "count"]},
    "ignore_case": {"type": "boolean"},
    "limit": _INTEGER | {"minimum": 1, "maximum": 500},
    "types": {"type": "array", "items": _STRING},
}
_SCHEMAS = {
    "save": {"type": "object", "properties": {"text": _STRING}, "required": ["text"]},
    "search": {"type": "object", "properties": _SEARCH, "required": ["pattern"]},
}
_ARGUMENTS = {
    "save": {"text": Path(json.decoder.__file__).read_text()[2000:3500]},
    "search": {
        "pattern": "def main",
        "path": "src/app",
        "mode": "content",
        "ignore_case": True,
        "limit": 40,
        "types": ["py", "pyi"],
    },
}


def our_grammar(form, format):
    tools = [Signature(name, schema) for name, schema in _SCHEMAS.items()]
    return calls_grammar(form, format, tools, Place.BEFORE_NAME, parallel=True)


def our_text(format, name):
    return write_calls(format, [(name, _ARGUMENTS[name])]).removeprefix(call_opening(format, None, 0)).rstrip()


def timed(work, *arguments):
    start = time.thread_time()
    result = work(*arguments)
    return time.thread_time() - start, result


# xgrammar


def xgrammar_masks():
    xgrammar = load_xgrammar()
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json"))
    tokens = [tokenizer.id_to_token(number) for number in range(tokenizer.get_vocab_size())]
    end = tokenizer.token_to_id("<|im_end|>")
    vocabulary = xgrammar.TokenizerInfo(tokens, xgrammar.VocabType.BYTE_LEVEL, stop_token_ids=[end])
    mask = numpy.zeros((1, len(tokens) // 32), numpy.int32)

    def seconds_per_mask(compiled, text):
        ids, means = tokenizer.encode(text, add_special_tokens=False).ids, []
        for _ in range(_ROUNDS):
            matcher, times = xgrammar.GrammarMatcher(compiled), []
            for token in [*ids, end]:
                times.append(timed(matcher.fill_next_token_bitmask, mask)[0])
                if not matcher.accept_token(token):
                    raise SystemExit(f"a grammar refused {tokens[token]!r} in {text!r}")
            means.append(statistics.mean(times))
        return statistics.median(means)

    own = {}
    for name, schema in _SCHEMAS.items():
        compiled = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(json.dumps(schema))
        own[name] = seconds_per_mask(compiled, json.dumps(_ARGUMENTS[name]))
        print(f"xgrammar's own JSON grammar, {name}: {own[name] * 1e6:.0f} µs a mask")
    for form in GrammarForm.STRUCTURAL_TAG, GrammarForm.XGRAMMAR_GBNF:
        rows = {"seconds to compile": {}} | {f"a mask over its own, {name}": {} for name in _SCHEMAS}
        for format_name, format in builtin_formats().items():
            rows["seconds to compile"][format_name], compiled = timed(
                compile_for, vocabulary, our_grammar(form, format)
            )
            for name in _SCHEMAS:
                ratio = seconds_per_mask(compiled, our_text(format, name)) / own[name]
                rows[f"a mask over its own, {name}"][format_name] = ratio
        for title, row in rows.items():
            worst = max(row, key=row.get)
            print(f"{form.name}, {title}: median {statistics.median(row.values()):.2f}, {worst} {row[worst]:.2f}")


# llama.cpp


class _Parameters(ctypes.Structure):
    _fields_ = [("unread", ctypes.c_byte * 256)]  # more than llama_model_params, which is passed on as it comes


class _Candidates(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("chosen", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    ]


class LlamaSampler:
    """llama.cpp's grammar sampler. The server tries the sampled token alone, and all tokens only if that is refused."""

    def __init__(self, gguf):
        self._llama = llama = ctypes.CDLL(Path(shutil.which("llama-server")).resolve().parents[1] / "lib/libllama.so")
        self._quiet = ctypes.CFUNCTYPE(None)(lambda: None)
        llama.llama_log_set(self._quiet, None)
        llama.llama_backend_init()
        llama.llama_model_default_params.restype = _Parameters
        for function in llama.llama_model_load_from_file, llama.llama_model_get_vocab, llama.llama_sampler_init_grammar:
            function.restype = type("Handle", (ctypes.c_void_p,), {})  # A subclass is not turned into a number.
        model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
        self._vocabulary = llama.llama_model_get_vocab(model)
        self._every_token = range(llama.llama_vocab_n_tokens(self._vocabulary))

    def costs(self, grammar, text):
        """The seconds to parse the grammar, to take one of the text's tokens, and to mask every token at one."""
        ids = (ctypes.c_int32 * 4096)()
        count = self._llama.llama_tokenize(self._vocabulary, text.encode(), len(text.encode()), ids, 4096, False, True)
        parsing, sampler = timed(self._llama.llama_sampler_init_grammar, self._vocabulary, grammar.encode(), b"root")
        taking, masking = [], []
        for at, token in enumerate(ids[:count]):
            if at % (count // 10) == 0:
                masking.append(self._apply(sampler, self._every_token)[0])
            seconds, logits = self._apply(sampler, [token])
            if logits[0] == -numpy.inf:
                raise SystemExit(f"a grammar refused token {at} of {text!r}")
            taking.append(seconds + timed(self._llama.llama_sampler_accept, sampler, token)[0])
        self._llama.llama_sampler_free(sampler)
        return parsing, statistics.mean(taking), statistics.mean(masking)

    def _apply(self, sampler, tokens):
        data = numpy.zeros(len(tokens), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
        data["id"] = tokens
        candidates = ctypes.byref(_Candidates(data.ctypes.data, len(data), -1, False))
        return timed(self._llama.llama_sampler_apply, sampler, candidates)[0], data["logit"]


def chat_routes_grammar(gguf, template):
    """The template that llama-server uses, and the grammar that its chat route holds calls to."""
    flags = ("--chat-template-file", template) if template else ()
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in _SCHEMAS.items()
    ]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 1, "verbose": True}
    with llama_server(port := free_port(), "--jinja", "--verbose", *flags, gguf=gguf):
        reply = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=120).json()
        text = httpx.get(f"http://127.0.0.1:{port}/props").json()["chat_template"]
    return text, reply["__verbose"]["generation_settings"]["grammar"]


def llama_cpp_masks(gguf, templates):
    sampler = LlamaSampler(gguf)
    for template in templates or [None]:
        text, own = chat_routes_grammar(gguf, template)
        profile = profile_of(text)
        format = profile.format
        for name, arguments in _ARGUMENTS.items():
            runs = {
                "own": (own, write_calls(format, [(name, arguments)])),
                "ours": (our_grammar(GrammarForm.LLAMA_CPP_GBNF, format), our_text(format, name)),
            }
            rounds = [[sampler.costs(*run) for run in runs.values()] for _ in range(_ROUNDS)]
            theirs, ours = numpy.median(rounds, axis=0)
            for title, before, now in zip(("parsing", "a token", "a whole mask"), theirs, ours, strict=True):
                figures = f"{now * 1e6:,.0f} µs, {now / before:.2f} of its chat route's"
                print(f"{profile.detection.name}, {name}, {title}: {figures}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        llama_cpp_masks(sys.argv[1], sys.argv[2:])
    else:
        xgrammar_masks()
