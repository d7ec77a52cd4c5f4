"""Holds a model to valid calls, with a grammar in the form that its engine is fastest with.

An engine lists the forms that it may take, best first. If it refuses one, the next is tried. After the last, the call
goes on with no grammar, and is only checked.

A refusal may be due to this one grammar, or to its form: an early release takes no structural tag, and a backend other
than xgrammar cannot apply these grammars at all. So the engine is then sent a tiny sample of each form, and those that
it refuses are left out for a while. That also keeps GBNF from llguidance, whose lexer would forbid valid calls.

A grammar is written in a child process, and then kept. An agent sends the same tools on every turn.
"""

import hashlib
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from cachetools import LRUCache, TTLCache
from msgspec.json import encode
from msgspec.structs import replace

from thinkgate_parsers import Format
from thinkgate_parsers.integration import GrammarForm, Place, Signature, calls_grammar, json_grammar

from ..core.completion import Delta, EngineRequest
from ..core.context import cache_scope
from ..core.errors import ApiError
from ..core.isolation import isolated
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..core.request import Grammar, StructuralTag, ValidCalls

log = logging.getLogger("thinkgate")

Generate = Callable[[EngineRequest], AsyncGenerator[list[Delta], None]]

_CACHE_SIZE = 20_000_000  # characters, in each process
_LEFT_OUT_SECONDS = 300  # a restart with another backend changes nothing else that can be seen
_SAMPLES: dict[GrammarForm, Grammar | StructuralTag] = {
    GrammarForm.STRUCTURAL_TAG: StructuralTag(json_grammar(GrammarForm.STRUCTURAL_TAG, {"const": 1})),
    # Only xgrammar's GBNF has a look-ahead.
    GrammarForm.XGRAMMAR_GBNF: Grammar('root ::= first "b"\nfirst ::= "a" (="b")\n'),
}
_UNCOMPILABLE = "The engine of %r could not compile the grammar for a request's tools, so its calls are only checked."
_NOT_XGRAMMAR = (
    "The grammar backend of the engine of %r is not xgrammar, so strict and forced calls are only checked. "
    "llguidance and outlines cannot apply the gateway's grammars. %s."
)

_written = LRUCache[object, str](_CACHE_SIZE, getsizeof=len)


class CallGrammars:
    """Generates one engine's calls. `generate` sends a request whose constraint the engine can spell."""

    def __init__(self, generate: Generate, model: str, forms: tuple[GrammarForm, ...], backend_advice: str) -> None:
        self._model = model
        self._generate = generate
        self._forms = forms
        self._backend_advice = backend_advice
        self._left_out: TTLCache[GrammarForm, bool] = TTLCache(len(GrammarForm), _LEFT_OUT_SECONDS)

    async def generate(self, request: EngineRequest, calls: ValidCalls) -> AsyncGenerator[list[Delta], None]:
        """Yields the deltas of the first form that the engine takes."""
        is_uncompilable = False  # The engine knows a form, and has refused this grammar in it.
        for form in (*self._forms, None):
            if form in self._left_out:
                continue
            constraint = None
            if form:
                constraint = await _grammar_of(calls, form)
            has_begun = False
            try:
                async with aclosing(self._generate(replace(request, constraint=constraint))) as stream:
                    async for deltas in stream:
                        if is_uncompilable and not (form or has_begun):
                            log.warning(_UNCOMPILABLE, self._model)
                        has_begun = True
                        yield deltas
                return
            except ApiError as error:
                if has_begun or not form or error.code not in _signs_of_refusal(form):
                    raise
                await self._leave_out_unknown_forms()
                is_uncompilable = form not in self._left_out
                if is_uncompilable and error.code != "engine_refused":
                    raise  # The engine knows the form, so it has really failed.

    async def _leave_out_unknown_forms(self) -> None:
        unknown = [form for form in self._forms if form in _SAMPLES and not await self._takes_sample(form)]
        if GrammarForm.XGRAMMAR_GBNF in unknown and GrammarForm.XGRAMMAR_GBNF not in self._left_out:
            log.warning(_NOT_XGRAMMAR, self._model, self._backend_advice)
        self._left_out.update(dict.fromkeys(unknown, True))

    async def _takes_sample(self, form: GrammarForm) -> bool:
        sample = EngineRequest(Prompt((Rendered("Hello"),)), max_tokens=1, constraint=_SAMPLES[form])
        try:
            async for _ in self._generate(sample):
                pass
        except ApiError as error:
            if error.code not in _signs_of_refusal(form):
                raise
            return False
        return True


def _signs_of_refusal(form: GrammarForm) -> tuple[str, ...]:
    """The codes of the errors by which an engine may refuse a form. vLLM 0.15 fails on a tag that it does not know."""
    if form is GrammarForm.STRUCTURAL_TAG:
        return "engine_refused", "engine_error"
    return ("engine_refused",)


async def answer_grammar(schema: Json) -> str:
    """llama.cpp's grammar for an answer that fits the schema."""
    write = partial(json_grammar, GrammarForm.LLAMA_CPP_GBNF, schema)
    return await _cached(write, "the schema", schema)


async def _grammar_of(calls: ValidCalls, form: GrammarForm) -> Grammar | StructuralTag:
    tools = [Signature(tool.name, tool.parameters, tool.strict) for tool in calls.tools]
    write = partial(
        calls_grammar,
        form,
        calls.format,
        tools,
        Place(calls.place),
        name=calls.name,
        parallel=calls.parallel,
        in_list=calls.in_list,
        may_spell_end=calls.may_spell_end,
    )
    text = await _cached(write, "'tools'", [form.name, calls])
    if form is GrammarForm.STRUCTURAL_TAG:
        return StructuralTag(text)
    return Grammar(text)


async def _cached(write: Callable[[], str], what: str, source: object) -> str:
    """The grammar that `write` gives. `source` is all that it is written from.

    Each owner has its own entries, or the speed of a reply would show which tools another owner uses.
    """
    encoded = encode(source, enc_hook=Format.model_dump)
    key = (cache_scope(), hashlib.sha256(encoded).digest())
    text = _written.get(key)
    if text is None:
        text = await isolated(write, f"Writing a grammar for {what}", len(encoded))
        _written[key] = text
    return text
