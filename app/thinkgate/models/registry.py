"""Finds a model by the name that a client asks for."""

import asyncio
import logging

from ..config.schema import EVERY_MODEL, MB, Config
from ..core.errors import ApiError, SetupError
from ..engines.http.client import EngineClient
from ..engines.listing import list_models
from .chat_model import NoTemplateError
from .model import Model

log = logging.getLogger("thinkgate")
ONLY_MODEL = "default"  # also names the engine's model, where every model is served and there is just one
_STARTUP_WAIT = 5.0
_SILENT = "The engine does not answer."


class ModelRegistry:
    """All models: those that the configuration names, and those that the engine of its "*" entry lists."""

    def __init__(self, config: Config) -> None:
        self._max_frame = int(config.limits.frame_mb * MB)
        self._named: dict[str, Model] = {}
        self._every = config.models.get(EVERY_MODEL)
        self._lister = EngineClient(self._every, self._max_frame) if self._every else None
        self._listed: dict[str, Model] = {}
        for name, settings in config.models.items():
            try:
                model = Model(name, settings, self._max_frame)
            except SetupError as error:
                raise SetupError(f"{_label(name)}{error}") from None
            if name != EVERY_MODEL:
                self._named[name] = model
        self._names: list[str] = []

    async def refresh(self) -> None:
        """Asks the engine of the "*" entry, if there is one, which models it serves now."""
        if self._every and self._lister:
            names = list(await list_models(self._lister)) or [ONLY_MODEL]
            self._names = [self._every.upstream_model] if self._every.upstream_model else names
            for name in self._names:
                if name not in self._listed:
                    self._listed.setdefault(name, await asyncio.to_thread(Model, name, self._every, self._max_frame))

    def known(self) -> dict[str, Model]:
        return {name: self._listed[name] for name in self._names if name in self._listed} | self._named

    async def find(self, name: str) -> Model:
        if name in self._named:
            return self._named[name]
        # "default" asks each time, since a restarted engine may serve another model.
        if name not in self._names:
            await self.refresh()
        models = self.known()
        if name == ONLY_MODEL and len(self._names) == 1:
            name = self._names[0]
        if name not in models:
            message = f"The model '{name[:200]}' does not exist. This gateway serves: {', '.join(models)}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return models[name]

    async def verify(self) -> None:
        """Says what each model is. An engine that is down only gets a warning, but a wrong set-up stops start-up."""
        try:
            async with asyncio.timeout(_STARTUP_WAIT):
                await self.refresh()
        except (ApiError, TimeoutError) as error:
            log.warning("%s Its models answer 503 until it is up.", str(error) or _SILENT)
        await asyncio.gather(*map(_announce, self.known().values()))

    async def close(self) -> None:
        for owner in (*self._named.values(), *self._listed.values(), self._lister):
            if owner:
                await owner.close()


async def _announce(model: Model) -> None:
    try:
        # An engine that accepts connections but never answers must not hold start-up.
        async with asyncio.timeout(_STARTUP_WAIT):
            await model.upstream.ping()
        chat = await model.for_chat()
    except NoTemplateError as error:
        log.warning("warning: %s%s. Until then, a request to chat with it gets a 503.", _label(model.name), error)
        return
    except SetupError as error:
        raise SetupError(f"{_label(model.name)}{error}") from None
    except (ApiError, TimeoutError) as error:
        log.warning("%s%s It answers 503 until the engine is up.", _label(model.name), str(error) or _SILENT)
        return
    label, profile = _label(model.name), chat.profile
    log.info(
        "%s%s engine, %s format, template from %s",
        label,
        chat.engine.kind,
        profile.detection.name,
        profile.source.origin,
    )
    for problem in chat.problems():
        log.warning("warning: %s%s.", label, problem)


def _label(name: str) -> str:
    return "" if name == EVERY_MODEL else f"model {name}: "
