"""The settings that each coding agent needs for one model on the gateway, in that agent's own syntax.

A setting never holds a key. It names the variable that does.
A model's name may hold any character, so each syntax is written by its library.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from platformdirs import user_data_path

from ..core.errors import SetupError
from ..core.json import Json

KEY_VARIABLE = "THINKGATE_API_KEY"
_PROVIDER = "thinkgate"  # the gateway's name in an agent's settings

# Tokens. A large context gets what Claude Code allows by default.
_MOST_OUTPUT = 32_000
_MOST_OF_A_RESULT = 25_000


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a model can do, as its card says."""

    images: bool
    thinking: bool
    efforts: list[str]


@dataclass(frozen=True, slots=True)
class ServedModel:
    """A model, and how an agent reaches it."""

    root: str  # the gateway's URL, with no /v1
    name: str
    context_size: int
    abilities: Abilities
    needs_key: bool

    @property
    def output_size(self) -> int:
        """The most tokens of one reply, which must hold a whole file. An agent keeps this much of the context free."""
        return min(self.context_size // 4, _MOST_OUTPUT)

    @property
    def result_size(self) -> int:
        """The most tokens of one tool's result. Several must fit between one compaction and the next."""
        return min(self.context_size // 8, _MOST_OF_A_RESULT)

    @property
    def inputs(self) -> list[str]:
        if self.abilities.images:
            return ["text", "image"]
        return ["text"]


@dataclass(frozen=True, slots=True)
class CodingAgent:
    """One client that `thinkgate client` knows."""

    title: str
    settings: Callable[[ServedModel], str]
    where: str  # what to do with the settings
    first_prompt: int  # tokens, roughly, before any work
    least_context: int  # tokens; with fewer, a few tool results can end a session


# Claude Code

# A subagent may ask for any of these, whatever the main model is.
_CLAUDE_TIERS = ("HAIKU", "SONNET", "OPUS", "FABLE")
_CLAUDES_MARGIN = 13_000  # tokens that it keeps free, besides a reply's
_ROOM_FOR_THE_MARGIN = 65_536  # the least context that can spare them


def _claude_code(model: ServedModel) -> str:
    variables = {"ANTHROPIC_BASE_URL": model.root, "ANTHROPIC_MODEL": model.name}
    for tier in _CLAUDE_TIERS:
        variables[f"ANTHROPIC_DEFAULT_{tier}_MODEL"] = model.name
    variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(model.output_size)
    variables["CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS"] = str(model.result_size)
    variables["MAX_MCP_OUTPUT_TOKENS"] = str(model.result_size)
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]

    context = str(model.context_size)
    if model.context_size < _ROOM_FOR_THE_MARGIN:  # It would compact after nearly every result, and then give up.
        context = f"$(({model.context_size} + {_CLAUDES_MARGIN}))"
    lines.append(f"export CLAUDE_CODE_MAX_CONTEXT_TOKENS={context}")

    # With no token, or with an API key, it would send the gateway the user's credentials for Anthropic.
    lines.append(f'export ANTHROPIC_AUTH_TOKEN="${{{KEY_VARIABLE}:-unused}}"')
    lines.append("unset ANTHROPIC_API_KEY")
    return "\n".join(lines) + "\n"


# Codex

# An entry in the catalog has to bring a system prompt, which takes the place of Codex's own.
_CODEX_INSTRUCTIONS = """\
You are a coding agent. You work in the user's project, through the tools that you are given.

- Read the code that a task concerns before you change it. Follow the project's conventions and its AGENTS.md files.
- Go on until the task is done. Ask the user only what you cannot find out yourself.
- Change no more than the task needs. Leave the user's own changes alone, and commit only when asked to.
- Run the tests that cover your change, if there are any.
- End with a short account of what you changed, and of what you could not check.

Create, change and delete files with the apply_patch tool. Its input is a patch like this, with relative paths:

*** Begin Patch
*** Add File: notes.txt
+Each line of a new file begins with a plus sign.
*** Update File: shapes.py
@@
 def area(width, height):
-    return width + height
+    return width * height
*** Delete File: old.txt
*** End Patch
"""


def _codex(model: ServedModel) -> str:
    provider = {"name": _PROVIDER, "base_url": f"{model.root}/v1", "wire_api": "responses"}
    if model.needs_key:
        provider["env_key"] = KEY_VARIABLE
    settings = {
        "model": model.name,
        "model_provider": _PROVIDER,
        "model_context_window": model.context_size,
        "model_auto_compact_token_limit": model.context_size - model.output_size,
        "model_catalog_json": str(_save_catalog(model)),
        "web_search": "disabled",  # Only OpenAI's servers can run it.
        "model_providers": {_PROVIDER: provider},
    }
    return tomli_w.dumps(settings)


def _save_catalog(model: ServedModel) -> Path:
    """Writes the model's entry for Codex, which offers apply_patch only with one, and reads it only from a file."""
    digest = hashlib.sha256(f"{model.root} {model.name}".encode()).hexdigest()
    path = user_data_path("thinkgate", appauthor=False).absolute() / f"codex-catalog-{digest[:12]}.json"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps({"models": [_catalog_entry(model)]}, indent=2), encoding="utf-8")
    except OSError as error:
        raise SetupError(f"cannot write Codex's catalog to {path}: {error.strerror}") from None
    return path


def _catalog_entry(model: ServedModel) -> Json:
    efforts = model.abilities.efforts
    if efforts == ["none"]:  # Its thinking has only a switch, and any other level turns that on.
        efforts = ["none", "medium"]
    return {
        "slug": model.name,
        "display_name": model.name,
        "description": f"Served by thinkgate at {model.root}",
        "base_instructions": _CODEX_INSTRUCTIONS,
        "context_window": model.context_size,
        "input_modalities": model.inputs,
        "supported_reasoning_levels": [{"effort": effort, "description": ""} for effort in efforts],
        "apply_patch_tool_type": "freeform",
        "shell_type": "unified_exec",
        "truncation_policy": {"mode": "tokens", "limit": model.result_size},
        # Codex refuses an entry that lacks any of these.
        "visibility": "list",
        "supported_in_api": True,
        "priority": 1,
        "support_verbosity": False,
        "experimental_supported_tools": [],
    }


# opencode

# opencode replaces {env:NAME} and {file:PATH} anywhere in the file's text. Only the key is meant to be replaced.
_STRAY_PLACEHOLDER = re.compile(r'(?<!"apiKey": ")\{(?=env:|file:)')


def _opencode(model: ServedModel) -> str:
    options = {"baseURL": f"{model.root}/v1"}
    if model.needs_key:
        options["apiKey"] = f"{{env:{KEY_VARIABLE}}}"
    entry = {
        "tool_call": True,
        "reasoning": model.abilities.thinking,
        "attachment": model.abilities.images,
        "modalities": {"input": model.inputs, "output": ["text"]},
        "limit": {"context": model.context_size, "output": model.output_size},
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model.name: entry}}
    settings = {
        "model": f"{_PROVIDER}/{model.name}",
        "small_model": f"{_PROVIDER}/{model.name}",  # for titles, which it might ask of another provider
        "provider": {_PROVIDER: provider},
    }
    return _STRAY_PLACEHOLDER.sub(r"\\u007b", json.dumps(settings, indent=2)) + "\n"


AGENTS = {
    "claude-code": CodingAgent(
        title="Claude Code",
        settings=_claude_code,
        where="Run these lines in the shell that starts Claude Code.",
        first_prompt=12_000,
        least_context=_ROOM_FOR_THE_MARGIN,
    ),
    "codex": CodingAgent(
        title="Codex",
        settings=_codex,
        where="Put this in ~/.codex/config.toml. It names a catalog file, which has just been written.",
        first_prompt=6_000,
        least_context=32_768,
    ),
    "opencode": CodingAgent(
        title="opencode",
        settings=_opencode,
        where="Put this in a project's opencode.json, or in ~/.config/opencode/opencode.json.",
        first_prompt=8_000,
        least_context=32_768,
    ),
}
