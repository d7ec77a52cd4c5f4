"""Finds a model by the name that a client asks for, and checks all models at start-up.

A name is looked for in this order: the aliases, the models that the configuration names, and the models that the engine
of its "*" entry lists. That engine is asked again whenever a name is not known, so a new adapter needs no reload.

A model that cannot be served never stops the others.
"""

import asyncio
import logging
from contextlib import suppress

from ..config.schema import EVERY_MODEL, MB, Config, ModelConfig
from ..core.errors import ApiError, SetupError, bad_request
from ..core.prompt import TemplateSource
from ..engines.client import EngineClient
from ..engines.listing import DEFAULT_MODEL, base_model, list_models, listed_name
from ..sources.files import load_source
from ..templates.profile import TemplateProfile, build_profile
from .chat_model import ChatModel, NoTemplateError, open_chat_model
from .upstream import SingleFlight, Upstream

log = logging.getLogger("thinkgate")

# Seconds. An engine that accepts connections but never answers must not hold up the start.
_STARTUP_WAIT = 5.0
_DISCOVERY_WAIT = 15.0  # it takes several requests

_SILENT = "The engine does not answer."

Allowed = tuple[str, ...] | None  # the names and aliases of the models that a client may use; None is all
Templates = dict[str, TemplateSource]  # what each `template` of a configuration held when it was read


class Model:
    """One model that clients can ask for. It asks its engine for a chat template only when it is asked to chat."""

    def __init__(self, name: str, config: ModelConfig, max_frame: int, source: TemplateSource | None) -> None:
        self.name = name
        self.config = config
        self.upstream = Upstream(name, config, max_frame)
        self._chat: ChatModel | None = None
        self._loading = SingleFlight[ChatModel]()
        self._source = source  # the template that the configuration names
        if source:
            build_profile(source, config)  # a broken template stops start-up even if the engine is down

    async def for_chat(self) -> ChatModel:
        """The model with its template, on the engine as it is now."""
        engine = await self.upstream.engine()
        while self._chat is None or self._chat.engine is not engine:  # a load under way may be for an earlier engine
            self._chat = await self._loading.run(lambda: open_chat_model(self.config, engine, self._source))
        return self._chat

    async def profile(self) -> TemplateProfile:
        """Its template's profile as it was last known. Once there is one, this asks the engine nothing."""
        chat = self._chat or await self.for_chat()
        return chat.profile

    async def context_size(self) -> int | None:
        size = self.config.context_size or await self.upstream.context_size()
        if size:
            return size
        if self._source:
            return self._source.context_size
        return None

    async def close(self) -> None:
        self._loading.cancel()
        await self.upstream.close()


class ModelRegistry:
    """All models: those that the configuration names, and those that the engine of its "*" entry lists.

    It reads each template that the configuration names, unless it is given that in `templates`.
    """

    def __init__(self, config: Config, templates: Templates | None = None) -> None:
        self.templates = dict(templates or {})
        self._max_frame = int(config.limits.frame_mb * MB)
        self._named: dict[str, Model] = {}
        self.aliases: dict[str, str] = {}

        # The "*" entry, if there is one
        self._wildcard = config.models.get(EVERY_MODEL)
        self._wildcard_client: EngineClient | None = None
        if self._wildcard:
            self._wildcard_client = EngineClient(self._wildcard, self._max_frame)
        self._ever_listed: dict[str, Model] = {}  # none is dropped, since a reply may outlast its model's entry
        self._listed_now: list[str] = []
        self._default = ""  # the model that DEFAULT_MODEL stands for, if any does

        for name, settings in config.models.items():
            try:
                model = self._new_model(name, settings)  # for "*", this only checks the settings
            except SetupError as error:
                raise SetupError(f"{_label(name)}{error}") from None
            if name == EVERY_MODEL:
                self.aliases |= dict.fromkeys(settings.aliases, DEFAULT_MODEL)
            else:
                self.aliases |= dict.fromkeys(settings.aliases, name)
                self._named[name] = model

    async def find(self, name: str, allowed: Allowed = None) -> Model:
        """The model with this name or alias. One that is not allowed gets the same 404 as one that does not exist."""
        target = self.aliases.get(name, name)
        model = self._named.get(target) or await self._find_listed(target)
        if model is None or not self.allows(allowed, model.name):
            message = f"The model '{name[:200]}' does not exist. This gateway serves: {', '.join(self.known(allowed))}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return model

    async def only_name(self, allowed: Allowed = None) -> str:
        """The model for a request that names none."""
        if allowed and len(allowed) == 1 and EVERY_MODEL not in allowed:
            return allowed[0]
        names = list(self._named)
        if self._wildcard:
            if not self._named and not await self._has_same_default():
                await self.refresh()
            names.append(self._default)
        names = [name for name in names if self.allows(allowed, name)]
        if len(names) != 1 or not names[0]:
            served = ", ".join(self.known(allowed))
            raise bad_request(f"'model' is required, since this gateway serves: {served}.", "model")
        return names[0]

    def known(self, allowed: Allowed = None) -> dict[str, Model]:
        """The models that are known now. It asks no engine."""
        models = {name: self._ever_listed[name] for name in self._listed_now} | self._named
        if allowed is None:
            return models
        return {name: model for name, model in models.items() if self.allows(allowed, name)}

    def allows(self, allowed: Allowed, model_name: str) -> bool:
        """Whether any of the allowed names stands for this model. "*" stands for those that its engine lists."""
        if allowed is None or model_name in allowed:
            return True
        if EVERY_MODEL in allowed and model_name not in self._named:
            return True
        meant = (self.get(self.aliases.get(name, name)) for name in allowed)
        return any(model and model.name == model_name for model in meant)

    def get(self, name: str) -> Model | None:
        """A model among those that are known now. It asks no engine."""
        known = self.known()
        if name == DEFAULT_MODEL and name not in known:
            name = self._default
        return known.get(listed_name(name, known))

    async def refresh(self) -> None:
        """Asks the engine of the "*" entry, if there is one, which models it serves now."""
        if not self._wildcard or not self._wildcard_client:
            return
        listed = await list_models(self._wildcard_client)
        names = list(listed) or [DEFAULT_MODEL]
        if self._wildcard.upstream_model:
            names = [self._wildcard.upstream_model]
        for name in names:
            if name not in self._ever_listed:
                model = await asyncio.to_thread(self._new_model, name, self._wildcard)
                self._ever_listed.setdefault(name, model)  # another request may have made one meanwhile

        self._listed_now = names
        base = base_model(listed)
        if len(names) == 1:
            self._default = names[0]
        elif base:
            self._default = base.id
        else:
            self._default = ""

    async def verify(self) -> None:
        """Logs what each model is. Start-up stops only if every model has a fault that the operator must mend."""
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
        for model in (*self._named.values(), *self._ever_listed.values()):
            await model.close()
        if self._wildcard_client:
            await self._wildcard_client.close()

    def _new_model(self, name: str, settings: ModelConfig) -> Model:
        source = None
        if settings.template:
            source = self.templates.get(settings.template) or load_source(settings.template)
            self.templates[settings.template] = source
        return Model(name, settings, self._max_frame, source)

    async def _find_listed(self, name: str) -> Model | None:
        is_known = listed_name(name, self._listed_now) in self._listed_now
        if not is_known and name == DEFAULT_MODEL:
            is_known = await self._has_same_default()
        if not is_known:
            await self.refresh()
        return self.get(name)

    async def _has_same_default(self) -> bool:
        """Whether the engine still serves the model that `default` stood for. After a restart it may serve another."""
        if not self._default:
            return False
        with suppress(SetupError):
            engine = await self._ever_listed[self._default].upstream.engine()
            return engine.listed.id == self._default
        return False


async def _announce(model: Model) -> str:
    """Logs what the model is, and gives the fault in its set-up, or "" if it has none."""
    label = _label(model.name)
    try:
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
        format_name = chat.profile.detection.name
        origin = chat.profile.source.origin
        log.info("%s%s engine, %s format, template from %s", label, chat.engine.kind, format_name, origin)
        for problem in chat.problems():
            log.warning("warning: %s%s.", label, problem)
    return ""


def _label(name: str) -> str:
    """What begins a message about a model."""
    if name == EVERY_MODEL:
        return ""
    return f"model {name}: "
