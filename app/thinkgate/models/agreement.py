"""Checks that an engine will read the gateway's prompts as its own. A model answers a wrong prompt as usual."""

import calendar
import re
from contextlib import suppress

from thinkgate_parsers.integration import MARKER

from ..core.errors import ApiError, SetupError
from ..core.json import Json
from ..core.prompt import Prompt, Rendered
from ..engines.base import Engine
from ..sources.files import SUPPLY_ONE
from ..templates.profile import TemplateProfile
from ..templates.template import TemplateRefusal
from .chat_model import ChatModel, NoTemplateError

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
