"""Asks a server what it is, and what it serves."""

from ..config.schema import ModelConfig
from ..core.errors import SetupError
from .base import Engine
from .http.client import EngineClient
from .listing import ListedModel, list_models
from .llamacpp import LlamaCpp
from .lmdeploy import Lmdeploy
from .sglang import Sglang
from .transformers import Transformers
from .trtllm import Trtllm
from .vllm import Vllm

ENGINES: dict[str, type[Engine]] = {
    engine.kind: engine for engine in (Vllm, Sglang, Lmdeploy, Trtllm, LlamaCpp, Transformers, Engine)
}


async def discover(client: EngineClient, name: str, config: ModelConfig) -> Engine:
    listed = await list_models(client)
    if not config.upstream_model and name not in listed and len(listed) > 1:
        raise SetupError(
            f"the engine serves several models ({', '.join(listed)}). "
            "Choose one with `upstream_model:` in the config, or with --upstream-model"
        )
    model = config.upstream_model or (name if name in listed else next(iter(listed), name))
    entry = listed.get(model) or next(iter(listed.values()), ListedModel(model))
    entry = listed.get(entry.parent, entry)  # an adapter has its base model's template and context
    kind = ENGINES.get(config.engine) or next((kind for kind in ENGINES.values() if kind.recognises(entry)), Engine)
    engine = kind(client, model, entry)
    await engine.discover()
    engine.context_size = config.context_size or engine.context_size
    return engine
