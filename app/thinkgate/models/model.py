"""One model that clients can ask for."""

import asyncio

from ..config.schema import ModelConfig
from ..engines.base import Engine
from ..sources.files import load_source
from ..templates.profile import build_profile
from .agreement import check_agreement
from .chat_model import ChatModel, load_chat_model
from .single_flight import SingleFlight
from .upstream import Upstream


class Model:
    """A name, its configuration and its upstream. It looks for a chat template only when it is asked to chat."""

    def __init__(self, name: str, config: ModelConfig, max_frame: int) -> None:
        self.name, self.config = name, config
        self.upstream = Upstream(name, config, max_frame)
        self._source = load_source(config.template) if config.template else None
        self._chat: ChatModel | None = None
        self._loading = SingleFlight[ChatModel]()
        if self._source:
            build_profile(self._source, config)  # a broken template stops start-up even if the engine is down

    async def for_chat(self) -> ChatModel:
        """The model with its template, on the engine as it is now."""
        engine = await self.upstream.engine()
        while self._chat is None or self._chat.engine is not engine:
            self._chat = await self._loading.run(lambda: self._load(engine))
        return self._chat

    async def context_size(self) -> int | None:
        stated = self.config.context_size or await self.upstream.context_size()
        return stated or (self._source.context_size if self._source else None)

    async def close(self) -> None:
        self._loading.cancel()
        await self.upstream.close()

    async def _load(self, engine: Engine) -> ChatModel:
        chat = await asyncio.to_thread(load_chat_model, self.config, engine, self._source)
        await check_agreement(chat)
        return chat
