"""Joins a chat template to an engine, and checks that the two agree.

A model answers a wrong prompt as readily as a right one, so a mismatch would never show as an error. The gateway
therefore takes the template that the engine itself uses, wherever the engine says which that is. It refuses to chat if
it finds that the engine would read its prompts differently.

    open_chat_model    finds the template and probes it, and asks the engine about its tokenizer and its own prompts
    Vision             asks whether the model can see, once a request has an image
"""

import asyncio
import calendar
import logging
import math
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
from ..engines.control_ids import ControlIds
from ..sources.files import SUPPLY_ONE, load_gguf, load_source
from ..sources.tokenizer import source_from_tokenizer_config
from ..templates.images import ImageStyle
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from ..templates.template import TemplateRefusal
from .upstream import SingleFlight

log = logging.getLogger("thinkgate")

_IN_HUB_CACHE = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>\w+)/?$")

_QUESTION = "zqquestion"
_USUAL_BOS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>")  # for a bare template, which spells none
_MISTRALS_MARKER = "[INST]"
_BOS_AND_ONE_TOKEN = 2
_MOST_MARKERS = 8  # to ask the engine about
_MOST_PLACES_TO_CUT = 16  # Each takes a request to the engine, before the first long prompt.
_ONE_WORD = re.compile(r"[^\s'{]+")  # and no scrap of Jinja
_WORD = re.compile(r"[^\W\d]+")
_DATE_WORDS = {*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr}

_ASK_AGAIN_AFTER = 30.0  # seconds; the engine may have been restarted with the flag for images that it lacked
_NO_PLACEHOLDER = "its chat template prints no placeholder for one. If it does see, set `image_placeholder:`"
# A white strip of 256 by 32 pixels. Some processors refuse a thinner one, and some cut a square into many tiles.
SAMPLE_IMAGE = Image(
    "image/png",
    "iVBORw0KGgoAAAANSUhEUgAAAQAAAAAgAQAAAADV0ptJAAAAFklEQVR42mP4TwAwjCoYVTCqYKQqAAA/aPwuqUTQyAAAAABJRU5ErkJggg==",
)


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
    vision: "Vision"
    hidden_markers: tuple[str, ...]  # the special tokens in its markers that this engine would drop from its output

    def check_readable(self, prompt: Prompt) -> None:
        """Refuses a prompt if the engine would drop what divides the reply's reasoning from its answer."""
        hidden = self.hidden_markers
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
                raise unsupported("model", f"{why}. {self.engine.hiding_advice}, or turn thinking off if the model can")

    def problems(self) -> list[str]:
        """What the operator should be warned of."""
        problems = self.profile.problems()
        if self.hidden_markers:
            fault = f"the engine ({self.engine.kind}) drops {', '.join(self.hidden_markers)}"
            problems.append(f"{fault}, so this model's replies cannot be parsed. {self.engine.hiding_advice}")
        return problems


async def open_chat_model(config: ModelConfig, engine: Engine, configured: TemplateSource | None) -> ChatModel:
    """Raises a SetupError, with the cure, if the engine would not read the gateway's prompts as they are meant.

    An engine that cannot answer the questions about that is taken to agree, unless the model has Mistral's tokenizer.
    """
    chat = await asyncio.to_thread(_load_chat_model, config, engine, configured)
    try:
        if await _reads_control_tokens_as_text(engine, chat.profile):
            return await _served_by_ids(config, chat)
        if not config.template and not chat.profile.source.is_port:  # an engine's own ports differ from the publisher's
            await _check_template(chat)
    except ApiError as error:
        if error.code not in ("engine_error", "engine_refused") or chat.profile.source.control_ids:
            raise
    return chat


# Finding the template


def _load_chat_model(config: ModelConfig, engine: Engine, configured: TemplateSource | None) -> ChatModel:
    """Finds and probes the template. It may read files or download, so it belongs in a thread."""
    source = configured or _source_for(engine)
    if engine.source:  # a bare .jinja file does not say how BOS and EOS are spelt, or which tokens are special
        special_tokens = tuple(dict.fromkeys((*source.special_tokens, *engine.source.special_tokens)))
        source = replace(source, tokens={**engine.source.tokens, **source.tokens}, special_tokens=special_tokens)
    config = config.model_copy(update={"template_kwargs": engine.template_kwargs | config.template_kwargs})
    profile = _profile_for(engine, source, config)
    if not engine.context_size:
        engine.context_size = source.context_size

    configured_sampling = config.sampling.as_sampling()
    refused = engine.refused_settings(configured_sampling)
    if refused:
        raise SetupError(f"sampling.{refused[0]}: the engine ({engine.kind}) cannot honour it")
    sampling = configured_sampling.over(engine.sampling_defaults(source.sampling))
    if not engine.wants_text:
        engine.passages.markers = _places_to_cut(profile)
    markers = tuple(profile.format.markers())
    hidden = tuple(token for token in engine.hidden_tokens(source) if any(token in marker for marker in markers))
    return ChatModel(config, engine, profile, markers, sampling, Vision(engine, profile), hidden)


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


def _places_to_cut(profile: TemplateProfile) -> list[str]:
    """The markers that may bound the turns of a prompt, the likeliest first."""
    source = profile.source
    markers = re.findall(MARKER, _sample_prompt(profile))
    markers.append(source.tokens.get("eos_token", ""))
    markers += re.findall(MARKER, source.text + source.tool_text)
    words = [marker for marker in dict.fromkeys(markers) if _ONE_WORD.fullmatch(marker)]
    return words[:_MOST_PLACES_TO_CUT]


def _source_for(engine: Engine) -> TemplateSource:
    """The template that the engine uses, which may be its operator's, with the facts from the model's own files."""
    if engine.source and engine.source.text:
        return engine.source
    from_engine = _engines_own_template(engine)
    try:
        from_model = _models_own_source(engine)
    except SetupError as error:
        if from_engine.text:
            return from_engine
        reason = str(error).removesuffix(f". {SUPPLY_ONE}").rstrip(".")
        advice = ". ".join(filter(None, (reason, engine.template_advice, SUPPLY_ONE)))
        raise NoTemplateError(f"the engine ({engine.kind}) gives no chat template, and {advice}") from None
    is_same = from_engine.text == from_model.text and from_engine.tool_text == from_model.tool_text
    if is_same or not from_engine.text:
        return from_model
    return replace(from_model, origin=from_engine.origin, text=from_engine.text, tool_text=from_engine.tool_text)


def _engines_own_template(engine: Engine) -> TemplateSource:
    """The template that the engine hands out or names. Its `text` is empty if it does neither."""
    if not engine.template_setting:
        return source_from_tokenizer_config(engine.tokenizer_config, "the engine")
    path = Path(engine.template_setting)
    # An engine may name a template, but must not have the gateway read any other file.
    if path.suffix == ".jinja" and path.is_absolute() and os.access(path, os.R_OK):
        return load_source(str(path))
    raise NoTemplateError(
        f"the engine ({engine.kind}) was started with the chat template {engine.template_setting}, "
        f"which is no .jinja file that the gateway can see. {SUPPLY_ONE}"
    )


def _models_own_source(engine: Engine) -> TemplateSource:
    """The source in the files that the engine names."""
    if engine.gguf_path:
        try:
            return load_gguf(engine.gguf_path)
        except SetupError:
            if not engine.model_path:
                raise
    if not engine.model_path:
        raise SetupError("it names no file of the model's")
    return load_source(_reference(engine.model_path))


def _reference(model_path: str) -> str:
    """What to load for the engine's path. One in the engine's own Hugging Face cache names a repository."""
    path = Path(model_path)
    if path.is_file():  # an engine does not get to choose which of our files is read
        raise SetupError(f"{model_path} is not a model folder")
    cached = _IN_HUB_CACHE.search(model_path)
    if cached and not path.is_dir():
        return f"{cached['owner']}/{cached['name']}@{cached['commit']}"
    return model_path


# Checking that the engine agrees


async def _reads_control_tokens_as_text(engine: Engine, profile: TemplateProfile) -> bool:
    """Mistral's own tokenizer never makes a control token of text, so it reads `[INST]` as so many characters.

    Some models' markers really are plain text. But a tokenizer that adds a BOS has at least that control token, and
    should read it as one.
    """

    async def length(text: str) -> int:
        return await engine.tokenized_length(Prompt((Rendered(text),), lacks_bos=True)) or 0

    if _MISTRALS_MARKER in profile.source.control_ids:  # The risk is known, so it is worth generating a token to ask.
        tokens = await engine.count(Prompt((Rendered(_MISTRALS_MARKER),), lacks_bos=True)) or 0
        return tokens > _BOS_AND_ONE_TOKEN
    adds_bos = await length("a") == _BOS_AND_ONE_TOKEN
    if not adds_bos:
        return False
    markers = list(dict.fromkeys(re.findall(MARKER, _sample_prompt(profile))))
    words = [profile.source.tokens.get("bos_token"), *markers[:_MOST_MARKERS], *_USUAL_BOS]
    for word in words:
        if word and await length(word) <= _BOS_AND_ONE_TOKEN:
            return False
    return True


async def _served_by_ids(config: ModelConfig, chat: ChatModel) -> ChatModel:
    """The model, on an engine that has to be sent its control tokens as ids. Those are in its tekken.json."""
    engine = chat.engine
    source = chat.profile.source
    if not source.control_ids:  # The template was named apart from the model's files.
        with suppress(SetupError):
            from_model = await asyncio.to_thread(_models_own_source, engine)
            source = source.with_control_ids(from_model.control_ids)
            chat = await asyncio.to_thread(_load_chat_model, config, engine, source)

    control_ids = ControlIds(source.control_ids, engine.tokenize)
    if not source.control_ids:
        obstacle = "The model has no tekken.json that the gateway can see, from which to send their ids"
    elif not engine.capabilities.completes_ids or not await control_ids.are_the_engines():
        obstacle = "It cannot be sent their ids either, since it does not tokenize as the model's tekken.json does"
    else:
        engine.control_ids = control_ids
        return chat
    raise SetupError(
        f"the engine ({engine.kind}) reads the control tokens in a prompt as plain text, as Mistral's own tokenizer "
        f"does, so each prompt would be spoilt. {obstacle}. {engine.tokenizer_advice}, or serve a GGUF file with "
        "llama-server"
    )


async def _check_template(chat: ChatModel) -> None:
    """An engine may have a template of its operator's, and not hand it out. Then its own prompts differ from ours."""
    engine = chat.engine
    if chat.profile.format.channels:  # engines write such prompts in code, whatever template they have
        return
    theirs = await engine.own_prompt(_sample_messages(), chat.config.template_kwargs)
    ours = _sample_prompt(chat.profile)
    is_comparable = _QUESTION in theirs and _QUESTION in ours
    if not is_comparable or _words(theirs) == _words(ours):
        return
    cure = "If it was started with default template kwargs, give them under `template_kwargs:`"
    if not engine.tokenizer_config:
        cure += f". If with a template of its own: {engine.template_advice}"
    raise NoTemplateError(
        f"the engine ({engine.kind}) renders a chat otherwise than the template from {chat.profile.source.origin} "
        f"does. {cure}. Or else choose the template yourself. {SUPPLY_ONE}"
    )


def _sample_messages() -> list[Json]:
    """A new list each time, since a template may change what it is given."""
    return [{"role": "user", "content": _QUESTION}]


def _sample_prompt(profile: TemplateProfile) -> str:
    """What the template prints by itself, with none of the gateway's repairs."""
    try:
        return profile.template.render(_sample_messages(), tools=None, generate=True, kwargs={})
    except TemplateRefusal:
        return ""


def _words(prompt: str) -> list[str]:
    """What is compared of a prompt. Tokenizers change spaces, and two hosts need not agree on the date."""
    return [word for word in _WORD.findall(prompt) if word not in _DATE_WORDS]


# Images


class Vision:
    """Finds out whether one model, on one engine, can be shown images. A yes is kept, and a no is asked again."""

    def __init__(self, engine: Engine, profile: TemplateProfile) -> None:
        self._engine = engine
        self._profile = profile
        self._fault = ""
        self._logged_fault = ""
        self._expires = 0.0
        self._asking = SingleFlight[str]()

    async def fault(self) -> str:
        """Why the model cannot be shown an image, or "" if it can."""
        if not self._profile.images.placeholder:
            return _NO_PLACEHOLDER
        if self._engine.control_ids:
            return f"a prompt with one cannot be sent as token ids. {self._engine.tokenizer_advice}"
        if time.monotonic() > self._expires:
            self._fault = await self._asking.run(self._ask)
            if self._fault:
                self._expires = time.monotonic() + _ASK_AGAIN_AFTER
            else:
                self._expires = math.inf
        return self._fault

    def warn_once(self, fault: str) -> None:
        """Logs a fault that a request has met. For an image in a tool's result, no client hears the cure."""
        if fault and fault != self._logged_fault:
            log.warning("warning: %s cannot be shown images: %s.", self._engine.model, fault)
        self._logged_fault = fault

    async def _ask(self) -> str:
        question = Request("", [Turn("user", (SAMPLE_IMAGE, TextPart("What is this?")))])
        return await self._engine.image_fault(render(self._profile, question))
