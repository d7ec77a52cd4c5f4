"""xgrammar, the compiler that vLLM, SGLang and TRT-LLM apply grammars with, as the judge of ours.

It is installed without PyTorch and transformers. It imports both, and needs neither for what is asked of it here.
"""

import json
import string
import sys
from functools import cache
from unittest.mock import MagicMock

import numpy

_NOT_INSTALLED = ("torch", "transformers")
_CHARACTERS = string.printable[:95] + "\n\té潮🌊°«»"
_ENDING_SIGNS = "\"'}]),"


@cache
def load_xgrammar():
    real = {name: sys.modules.get(name) for name in _NOT_INSTALLED}
    try:
        sys.modules.update(dict.fromkeys(_NOT_INSTALLED))  # This one does without them, if their import fails.
        import tvm_ffi  # noqa: F401

        sys.modules.update({name: MagicMock(LogitsProcessor=object) for name in _NOT_INSTALLED})
        import xgrammar
    finally:
        for name, module in real.items():
            del sys.modules[name]
            if module:
                sys.modules[name] = module
    return xgrammar


def compile_for(vocabulary, grammar):
    """GBNF, a structural tag or a JSON Schema, compiled for xgrammar's description of a vocabulary."""
    compiler = load_xgrammar().GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)
    if isinstance(grammar, dict):
        return compiler.compile_json_schema(json.dumps(grammar))
    if grammar.startswith("{"):
        return compiler.compile_structural_tag(grammar)
    return compiler.compile_grammar(grammar)


def rules_in(grammar):
    """The GBNF of a grammar in any form."""
    if grammar.startswith("{"):
        return json.loads(grammar)["format"]["content"]["grammar"]
    return grammar


class Judge:
    """Says which texts a grammar accepts."""

    def __init__(self, grammar):
        self._compiled = compile_for(load_xgrammar().TokenizerInfo([]), grammar)

    def longest_match(self, text):
        """The length of the longest start of the text that the grammar accepts, or None."""
        matcher, longest = load_xgrammar().GrammarMatcher(self._compiled, terminate_without_stop_token=True), None
        for length in range(len(text) + 1):
            if matcher.is_completed():
                longest = length
            if length == len(text) or not matcher.accept_string(text[length]):
                return longest
        return longest

    def accepts(self, text):
        matcher = load_xgrammar().GrammarMatcher(self._compiled)
        return matcher.accept_string(text) and matcher.is_completed()


class RandomModel:
    """Writes whatever a grammar's masks allow. Each marker is one of its tokens, and so is most of each."""

    def __init__(self, grammar, markers):
        pieces = {*_CHARACTERS, *"".join(markers), *markers, *(marker[:-1] for marker in markers)} - {""}
        self._tokens = ["", *sorted(pieces)]  # The first ends the turn.
        self._weights = [500, *(12 if token in _ENDING_SIGNS or len(token) > 1 else 1 for token in self._tokens[1:])]
        vocabulary = load_xgrammar().TokenizerInfo(["<end>", *self._tokens[1:]], stop_token_ids=[0])
        self._compiled = compile_for(vocabulary, grammar)

    def write(self, random):
        matcher, text = load_xgrammar().GrammarMatcher(self._compiled), ""
        mask = numpy.zeros((1, len(self._tokens) // 32 + bool(len(self._tokens) % 32)), numpy.int32)
        while not matcher.is_terminated():
            matcher.fill_next_token_bitmask(mask)
            bits = numpy.unpackbits(mask.view(numpy.uint8), count=len(self._tokens), bitorder="little")
            allowed = bits.nonzero()[0].tolist()
            if random.random() < 0.1:  # Masks are worked out by short cuts, which a grammar's hints can mislead.
                assert allowed == [token for token in range(len(self._tokens)) if matcher.fork().accept_token(token)]
            assert allowed, f"no token may follow {text!r}"
            (token,) = random.choices(allowed, [self._weights[token] for token in allowed])
            assert matcher.accept_token(token)
            text += self._tokens[token]
        return text
