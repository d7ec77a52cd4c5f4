"""Follows a model's engine through restarts. It needs no chat template."""

from ..config.schema import ModelConfig
from ..engines.base import Engine
from ..engines.discovery import discover
from ..engines.http.client import EngineClient
from ..engines.listing import list_models
from .single_flight import SingleFlight


class Upstream:
    """The server behind one model: the connections to it, and the engine that was last found there."""

    def __init__(self, name: str, config: ModelConfig, max_frame: int) -> None:
        self._name, self._config = name, config
        self._client = EngineClient(config, max_frame)
        self._engine: Engine | None = None
        self._facts: tuple[object, ...] = ()
        self._discovery = SingleFlight[Engine]()

    async def engine(self) -> Engine:
        """The engine as it is now. It is the same object for as long as nothing about it has changed."""
        if self._engine and self._client.connected and not self._engine.is_suspect:
            return self._engine
        return await self._discovery.run(self._discover)

    async def ping(self) -> None:
        await list_models(self._client)

    async def close(self) -> None:
        self._discovery.cancel()
        await self._client.close()

    async def _discover(self) -> Engine:
        if self._engine:
            self._engine.is_suspect = True  # until this ends well
        found = await discover(self._client, self._name, self._config)
        facts = (found.kind, found.model, found.model_path, found.context_size, found.source)
        if self._engine is None or facts != self._facts:
            self._engine, self._facts = found, facts
        self._engine.is_suspect = False
        return self._engine
