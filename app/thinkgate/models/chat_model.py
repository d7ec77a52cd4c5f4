"""Joins a chat template to an engine."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from thinkgate_parsers.integration import MARKER, Thinking, starting_mode

from ..config.schema import ModelConfig
from ..core.errors import SetupError, unsupported
from ..core.prompt import Prompt, TemplateSource
from ..core.request import IMAGE_MARK, Sampling
from ..engines.base import Engine
from ..sources.files import SUPPLY_ONE, load_source, source_from_tokenizer_config
from ..templates.images import ImageStyle
from ..templates.profile import TemplateProfile, build_profile
from .vision import Vision

_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/(\w+)/?$")


class NoTemplateError(SetupError):
    """Neither the configuration nor the engine gives a chat template. The model may be one that does not chat."""


@dataclass(frozen=True, slots=True)
class ChatModel:
    """A model that is ready to chat. A request keeps the one that it began with, even if the engine is replaced."""

    config: ModelConfig
    engine: Engine
    profile: TemplateProfile
    markers: tuple[str, ...]  # of its format
    sampling: Sampling  # its defaults
    vision: Vision

    def hidden_markers(self) -> list[str]:
        """The format's markers that this engine would drop from its output."""
        special = () if self.engine.capabilities.shows_special_tokens else self.profile.source.special_tokens
        return [token for token in special if any(token in marker for marker in self.markers)]

    def check_readable(self, prompt: Prompt) -> None:
        """Refuses a prompt if the engine would drop what divides the reply's reasoning from its answer."""
        hidden = self.hidden_markers()
        format = self.profile.format
        if not hidden or not self.profile.expects_thought:
            return
        if starting_mode(prompt.conversation, format) is Thinking.CLOSED:
            return
        dividers: tuple[str, ...] = ()
        if format.channels:
            dividers = format.channels.body
        elif format.reasoning:
            dividers = (*format.reasoning.open, *format.reasoning.close)
        for token in hidden:
            if any(token in divider for divider in dividers):
                why = f"its engine ({self.engine.kind}) drops {token}, so reasoning would pass for the answer"
                raise unsupported("model", f"{why}. Use another engine, or turn thinking off if the model can")

    def problems(self) -> list[str]:
        hidden, kind = ", ".join(self.hidden_markers()), self.engine.kind
        dropped = f"the engine ({kind}) drops {hidden}, so this model's replies cannot be parsed; use another"
        return self.profile.problems() + ([dropped] if hidden else [])


def load_chat_model(config: ModelConfig, engine: Engine, configured: TemplateSource | None) -> ChatModel:
    """Finds and probes the template. It may read files or download, so it belongs in a thread."""
    source = configured or _engines_source(engine)
    config = config.model_copy(update={"template_kwargs": engine.template_kwargs | config.template_kwargs})
    if engine.source:  # a bare .jinja file does not say how BOS and EOS are spelt
        source = replace(source, tokens={**engine.source.tokens, **source.tokens})
    profile = _profile_for(engine, source, config)
    engine.context_size = engine.context_size or source.context_size
    own = config.sampling.as_sampling()
    if refused := engine.refused_settings(own):
        raise SetupError(f"sampling.{refused[0]}: the engine ({engine.kind}) cannot honour it")
    markers = tuple(profile.format.markers())
    sampling = own.over(engine.sampling_defaults(source.sampling))
    return ChatModel(config, engine, profile, markers, sampling, Vision(engine, profile))


def _profile_for(engine: Engine, source: TemplateSource, config: ModelConfig) -> TemplateProfile:
    """The template's profile, with images placed as this engine needs them."""
    profile = build_profile(source, config)
    if engine.capabilities.wraps_images:
        return replace(profile, images=ImageStyle(IMAGE_MARK, as_parts=False))
    needed = engine.capabilities.image_placeholders.get(profile.images.placeholder)
    if not needed or config.image_placeholder:
        return profile
    special_tokens = (*source.special_tokens, *re.findall(MARKER, needed))  # so that clients' text cannot hold them
    profile = build_profile(replace(source, special_tokens=special_tokens), config)
    return replace(profile, images=replace(profile.images, for_engine=needed))


def _engines_source(engine: Engine) -> TemplateSource:
    """The template that the engine uses, which may be its operator's. The model's own files say more about the rest."""
    if engine.source and engine.source.text:
        return engine.source
    own = _own_template(engine)
    try:
        from_model = load_source(_reference(engine.model_path))
    except SetupError as error:
        if own.text:
            return own
        reason = str(error).removesuffix(f". {SUPPLY_ONE}").rstrip(".")
        advice = ". ".join(filter(None, (reason, engine.template_advice, SUPPLY_ONE)))
        raise NoTemplateError(f"the engine ({engine.kind}) gives no chat template, and {advice}") from None
    if not own.text or (own.text, own.tool_text) == (from_model.text, from_model.tool_text):
        return from_model
    return replace(from_model, origin=own.origin, text=own.text, tool_text=own.tool_text)


def _own_template(engine: Engine) -> TemplateSource:
    """The template that the engine hands out or names. Its `text` is empty if it does neither."""
    if not engine.template_setting:
        return source_from_tokenizer_config(engine.tokenizer_config, "the engine")
    path = Path(engine.template_setting)
    if path.suffix == ".jinja" and path.is_absolute() and os.access(path, os.R_OK):  # and no other file of ours
        return load_source(str(path))
    raise NoTemplateError(
        f"the engine ({engine.kind}) was started with the chat template {engine.template_setting}, "
        f"which is no .jinja file that the gateway can see. {SUPPLY_ONE}"
    )


def _reference(model_path: str) -> str:
    """What to load for the engine's path. One in the engine's own Hugging Face cache names a repository."""
    path = Path(model_path)
    if path.is_file():  # an engine does not get to choose which of our files is read
        raise SetupError(f"{model_path} is not a model folder")
    cached = _IN_HUB_CACHE.search(model_path)
    return "{}/{}@{}".format(*cached.groups()) if cached and not path.is_dir() else model_path
