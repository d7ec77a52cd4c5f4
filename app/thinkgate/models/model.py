"""One model: it joins a template to an engine, and follows that engine through restarts."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.schema import ModelConfig
from ..core.errors import SetupError
from ..core.request import Json
from ..engines.base import Engine
from ..engines.discovery import discover, list_models
from ..engines.http.client import EngineClient
from ..templates.profile import TemplateProfile, build_profile
from ..templates.sources import SUPPLY_ONE, TemplateSource, load_source


@dataclass(frozen=True, slots=True)
class ChatModel:
    """A model as it stands for one request."""

    config: ModelConfig
    engine: Engine
    profile: TemplateProfile
    markers: tuple[str, ...]
    sampling: Json  # the model's defaults

    def hidden_markers(self) -> list[str]:
        """The format's markers that this engine would drop from its output."""
        special = () if self.engine.shows_special_tokens else self.profile.source.special_tokens
        return [token for token in special if any(token in marker for marker in self.markers)]

    def problems(self) -> list[str]:
        hidden = ", ".join(self.hidden_markers())
        dropped = (
            f"the engine ({self.engine.kind}) drops {hidden}, so this model's replies cannot be parsed; use another"
        )
        return self.profile.problems() + ([dropped] if hidden else [])


class Model:
    def __init__(self, name: str, config: ModelConfig, max_frame: int) -> None:
        self.name, self.config = name, config
        self._client = EngineClient(config, max_frame)
        self._source = load_source(config.template) if config.template else None
        self._backend: ChatModel | None = None
        self._facts: tuple[object, ...] = ()
        self._stale = True
        self._asking: asyncio.Task[ChatModel] | None = None
        if self._source:
            build_profile(self._source, config)  # a broken template stops start-up even if the engine is down

    async def backend(self) -> ChatModel:
        if self._backend and self._client.connected and not (self._stale or self._asking):
            return self._backend
        if self._asking is None:
            self._asking = asyncio.create_task(self._ask())
            self._asking.add_done_callback(self._asked)
        return await asyncio.shield(self._asking)  # other requests may be waiting for the same answer

    async def ping(self) -> None:
        await list_models(self._client)

    def invalidate(self) -> None:
        """Behind a proxy, an error may be the only sign of a restart."""
        self._stale = True

    async def close(self) -> None:
        if self._asking:
            self._asking.cancel()
        await self._client.close()

    def _asked(self, task: asyncio.Task[ChatModel]) -> None:
        self._asking = None
        self._stale = task.cancelled() or task.exception() is not None

    async def _ask(self) -> ChatModel:
        engine = await discover(self._client, self.name, self.config)
        facts = (engine.kind, engine.model, engine.model_path, engine.context_size, engine.source)
        if self._backend and facts == self._facts:
            return self._backend
        profile = await asyncio.to_thread(self._profile, engine)
        engine.context_size = engine.context_size or profile.source.context_size
        own = self.config.sampling.model_dump(exclude_none=True)
        if refused := [name for name, value in own.items() if not engine.honours(name, value)]:
            raise SetupError(f"sampling.{refused[0]}: the engine ({engine.kind}) cannot honour it")
        sampling = dict(profile.source.sampling) | own
        self._backend = ChatModel(self.config, engine, profile, tuple(profile.format.markers()), sampling)
        self._facts = facts
        return self._backend

    def _profile(self, engine: Engine) -> TemplateProfile:
        source = self._source or _engines_source(engine)
        if engine.source:  # a bare .jinja file does not say how BOS and EOS are spelt
            source = replace(source, tokens=tuple((dict(engine.source.tokens) | dict(source.tokens)).items()))
        return build_profile(source, self.config)


def _engines_source(engine: Engine) -> TemplateSource:
    if engine.source and engine.source.text:
        return engine.source
    try:
        if Path(engine.model_path).is_file():  # an engine does not get to choose which of our files is read
            raise SetupError(f"{engine.model_path} is not a model folder")
        return load_source(engine.model_path)
    except SetupError as error:
        reason = str(error).removesuffix(f". {SUPPLY_ONE}").rstrip(".")
        raise SetupError(f"the engine ({engine.kind}) gives no chat template, and {reason}. {SUPPLY_ONE}") from None
