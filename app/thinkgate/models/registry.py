"""Finds a model by the name that a client asks for."""

import asyncio
import logging
from contextlib import suppress

from ..config.schema import EVERY_MODEL, MB, Config, ModelConfig
from ..core.errors import ApiError, SetupError, bad_request
from ..engines.base import Engine
from ..engines.client import EngineClient
from ..engines.listing import DEFAULT_MODEL, base_model, list_models
from ..sources.files import load_source
from ..templates.profile import build_profile
from .chat_model import ChatModel, NoTemplateError, check_agreement, load_chat_model
from .upstream import SingleFlight, Upstream

# One model that clients can ask for.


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


log = logging.getLogger("thinkgate")
_STARTUP_WAIT = 5.0
_DISCOVERY_WAIT = 15.0  # it takes several requests
_SILENT = "The engine does not answer."


class ModelRegistry:
    """All models: those that the configuration names, and those that the engine of its "*" entry lists."""

    def __init__(self, config: Config) -> None:
        self._max_frame = int(config.limits.frame_mb * MB)
        self._named: dict[str, Model] = {}
        self._every = config.models.get(EVERY_MODEL)
        self._lister = EngineClient(self._every, self._max_frame) if self._every else None
        self._listed: dict[str, Model] = {}  # all that it has ever listed, since a reply may outlast its entry
        self._names: list[str] = []  # those that it lists now
        self._default = ""  # the one that DEFAULT_MODEL stands for, if any does
        self.aliases = {
            alias: DEFAULT_MODEL if name == EVERY_MODEL else name
            for name, settings in config.models.items()
            for alias in settings.aliases
        }
        for name, settings in config.models.items():
            try:
                model = Model(name, settings, self._max_frame)
            except SetupError as error:
                raise SetupError(f"{_label(name)}{error}") from None
            if name != EVERY_MODEL:
                self._named[name] = model

    async def refresh(self) -> None:
        """Asks the engine of the "*" entry, if there is one, which models it serves now."""
        if not (self._every and self._lister):
            return
        listed = await list_models(self._lister)
        names = [self._every.upstream_model] if self._every.upstream_model else [*listed] or [DEFAULT_MODEL]
        for name in names:
            if name not in self._listed:
                self._listed.setdefault(name, await asyncio.to_thread(Model, name, self._every, self._max_frame))
        base = base_model(listed)
        self._names, self._default = names, names[0] if len(names) == 1 else base.id if base else ""

    def known(self) -> dict[str, Model]:
        return {name: self._listed[name] for name in self._names} | self._named

    def get(self, name: str) -> Model | None:
        """A model among those known now. It asks no engine."""
        known = self.known()
        return known.get(self._default if name == DEFAULT_MODEL and name not in known else name)

    async def only_name(self) -> str:
        """The model for a request that names none."""
        if self._every and not self._named and not await self._has_same_default():
            await self.refresh()
        names = [*self._named] + ([self._default] if self._every else [])
        if len(names) != 1 or not names[0]:
            raise bad_request(f"'model' is required, since this gateway serves: {', '.join(self.known())}.", "model")
        return names[0]

    async def find(self, name: str) -> Model:
        name = self.aliases.get(name, name)
        if name in self._named:
            return self._named[name]
        if name not in self._names and not (name == DEFAULT_MODEL and await self._has_same_default()):
            await self.refresh()
        if (model := self.get(name)) is None:
            message = f"The model '{name[:200]}' does not exist. This gateway serves: {', '.join(self.known())}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return model

    async def verify(self) -> None:
        """Says what each model is. Start-up stops only if every model has a fault that the operator must mend."""
        try:
            async with asyncio.timeout(_STARTUP_WAIT):
                await self.refresh()
        except (ApiError, TimeoutError) as error:
            log.warning("%s Its models answer 503 until it is up.", str(error) or _SILENT)
        faults = await asyncio.gather(*map(_announce, self.known().values()))
        if faults and all(faults):
            raise SetupError("\n".join(faults))
        for fault in filter(None, faults):
            log.warning("warning: %s. Until then, it answers 503.", fault)

    async def close(self) -> None:
        for owner in (*self._named.values(), *self._listed.values(), self._lister):
            if owner:
                await owner.close()

    async def _has_same_default(self) -> bool:
        """Whether the engine still serves the model that `default` stood for. After a restart it may serve another."""
        if self._default:
            with suppress(SetupError):
                return (await self._listed[self._default].upstream.engine()).listed.id == self._default
        return False


async def _announce(model: Model) -> str:
    """Logs what the model is, and gives the fault in its set-up, if it has one."""
    label = _label(model.name)
    try:
        # An engine that accepts connections but never answers must not hold start-up.
        async with asyncio.timeout(_STARTUP_WAIT):
            is_loaded = await model.upstream.is_loaded()
        if not is_loaded:
            log.info("%sthe engine will load it on its first request", label)
            return ""
        async with asyncio.timeout(_DISCOVERY_WAIT):
            await model.upstream.engine()
        chat = await model.for_chat()  # with no limit, since it may have to download a template
    except NoTemplateError as error:
        log.warning("warning: %s%s. Until then, a request to chat with it gets a 503.", label, error)
    except SetupError as error:
        return f"{label}{error}"
    except (ApiError, TimeoutError) as error:
        log.warning("%s%s It answers 503 until the engine is up.", label, str(error) or _SILENT)
    else:
        found = chat.engine.kind, chat.profile.detection.name, chat.profile.source.origin
        log.info("%s%s engine, %s format, template from %s", label, *found)
        for problem in chat.problems():
            log.warning("warning: %s%s.", label, problem)
    return ""


def _label(name: str) -> str:
    return "" if name == EVERY_MODEL else f"model {name}: "
