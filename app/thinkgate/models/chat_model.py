"""Joins a chat template to an engine."""

import calendar
import logging
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from thinkgate_parsers.integration import MARKER, Thinking, starting_mode

from ..config.schema import ModelConfig
from ..core.errors import ApiError, SetupError, unsupported
from ..core.json import Json
from ..core.prompt import Prompt, Rendered, TemplateSource
from ..core.request import IMAGE_MARK, Image, Request, Sampling, TextPart, Turn
from ..engines.base import Engine
from ..sources.files import SUPPLY_ONE, load_source, source_from_tokenizer_config
from ..templates.images import ImageStyle
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from ..templates.template import TemplateRefusal
from .upstream import SingleFlight

# Finds out whether a model can be shown images, the first time that a request has one.

log = logging.getLogger("thinkgate")
_ASK_AGAIN_AFTER = 30.0  # seconds; the engine may have been restarted with the flag that it lacked
_NO_PLACEHOLDER = "its chat template prints no placeholder for one. If it does see, set `image_placeholder:`"
# A white strip of 256 by 32 pixels. Some processors refuse a thinner one, and some cut a square into many tiles.
SAMPLE_IMAGE = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAQAAAAAgAQAAAADV0ptJAAAAFklEQVR42mP4TwAwjCoYVTCqYKQqAAA/aPwuqUTQyAAAAABJRU5ErkJggg==",
)


class Vision:
    """One model's ability to see, on one engine."""

    def __init__(self, engine: Engine, profile: TemplateProfile) -> None:
        self._engine, self._profile = engine, profile
        self._fault, self._expires = "", 0.0
        self._asking = SingleFlight[str]()

    async def fault(self) -> str:
        """Why the model cannot be shown an image, or nothing if it can."""
        if not self._profile.images.placeholder:
            return _NO_PLACEHOLDER
        if time.monotonic() > self._expires:
            self._fault = await self._asking.run(self._ask)
            self._expires = time.monotonic() + _ASK_AGAIN_AFTER if self._fault else float("inf")
        return self._fault

    async def _ask(self) -> str:
        question = Request("", [Turn("user", (SAMPLE_IMAGE, TextPart("What is this?")))])
        fault = await self._engine.image_fault(render(self._profile, question))
        if fault and fault != self._fault:  # an image in a tool's result becomes a note, and no client hears the cure
            log.warning("warning: %s cannot be shown images: %s.", self._engine.model, fault)
        return fault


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


# Checks that an engine will read the gateway's prompts as its own. A model answers a wrong prompt as usual.

_QUESTION = "zqquestion"
_USUAL_BOS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>")  # for a bare template, which spells none
_MOST_MARKERS = 8
_WORD = re.compile(r"[^\W\d]+")
_DATE_WORDS = {*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr}


async def check_agreement(chat: ChatModel) -> None:
    """Raises a SetupError with the cure. An engine that cannot answer these questions is given the benefit."""
    try:
        await _check_tokenizer(chat.engine, chat.profile)
        if not chat.config.template:
            await _check_template(chat)
    except ApiError as error:
        if error.code not in ("engine_error", "engine_refused"):
            raise


async def _check_tokenizer(engine: Engine, profile: TemplateProfile) -> None:
    """Mistral's own tokenizer never makes a control token of text, so it reads `[INST]` as so many characters.

    Some models' markers are plain text. But a tokenizer that adds a BOS has control tokens, and should read that one.
    """

    async def length(text: str) -> int | None:
        return await engine.tokenized_length(Prompt((Rendered(text),), lacks_bos=True))

    if await length("a") != 2:  # one for the BOS
        return
    markers = list(dict.fromkeys(re.findall(MARKER, _sample_prompt(profile))))[:_MOST_MARKERS]
    for word in filter(None, (profile.source.tokens.get("bos_token"), *markers, *_USUAL_BOS)):
        if (await length(word) or 0) <= 2:
            return
    raise SetupError(
        f"the engine ({engine.kind}) reads the control tokens in a prompt as plain text, as Mistral's own tokenizer "
        f"does, so each prompt would be spoilt. {engine.tokenizer_advice}, or serve a GGUF file with llama-server"
    )


async def _check_template(chat: ChatModel) -> None:
    """An engine may have a template of its operator's, and not hand it out. Then its own prompts differ from ours."""
    engine = chat.engine
    if chat.profile.format.channels:  # engines write such prompts in code, whatever template they have
        return
    engines = await engine.own_prompt(_messages(), chat.config.template_kwargs)
    ours = _sample_prompt(chat.profile)
    if _QUESTION not in engines or _QUESTION not in ours or _words(engines) == _words(ours):
        return
    cure = "If it was started with default template kwargs, give them under `template_kwargs:`"
    if not engine.tokenizer_config:
        cure += f". If with a template of its own: {engine.template_advice}"
    raise NoTemplateError(
        f"the engine ({engine.kind}) renders a chat otherwise than the template from {chat.profile.source.origin} "
        f"does. {cure}. Or else choose the template yourself. {SUPPLY_ONE}"
    )


def _messages() -> list[Json]:
    return [{"role": "user", "content": _QUESTION}]


def _sample_prompt(profile: TemplateProfile) -> str:
    """What the template prints by itself, with none of the gateway's repairs."""
    with suppress(TemplateRefusal):
        return profile.template.render(_messages(), None, True, {})
    return ""


def _words(prompt: str) -> list[str]:
    """What is compared of a prompt. Tokenizers change spaces, and two hosts need not agree on the date."""
    return [word for word in _WORD.findall(prompt) if word not in _DATE_WORDS]
