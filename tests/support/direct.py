"""Asks an engine through the gateway's own `Engine`, with no dialect, template or parser in between."""

from contextlib import asynccontextmanager

from thinkgate.config.schema import MB, ModelConfig
from thinkgate.core.completion import EngineRequest
from thinkgate.core.prompt import Prompt, Rendered
from thinkgate.models.upstream import Upstream


@asynccontextmanager
async def discovered(url, name="m", **settings):
    upstream = Upstream(name, ModelConfig(upstream=url, **settings), 16 * MB)
    try:
        yield await upstream.engine()
    finally:
        await upstream.close()


def prompt_of(text, **facts):
    return Prompt((Rendered(text),), **facts)


async def deltas_by_ids(engine, prompt, ids=None, **options):
    ids = ids or await engine.prompt_ids(prompt)
    request = EngineRequest(prompt, ids=ids, **options)
    return [delta async for deltas in engine.generate(request) for delta in deltas]


def ids_in(deltas):
    return [id for delta in deltas for id in delta.ids]


def text_in(deltas):
    return "".join(delta.text or "" for delta in deltas)
