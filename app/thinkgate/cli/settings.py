"""Turns flags, or the file that they name, into a configuration."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from ..config.file import describe, read_config
from ..config.schema import EVERY_MODEL, Config, StoreConfig
from ..core.errors import SetupError
from ..core.json import Json

NO_ENGINE = "http://engine.invalid"  # stands in where a command is given only a template or a format
_MODEL_KEYS = ("upstream", "template", "parser", "engine", "upstream_model", "upstream_key", "tool_calls")
_DEFAULT_FILE = Path("config.yaml")


def configure(
    arguments: Namespace, local: Mapping[str, str | None] | None = None, *, needs_engine: bool = True
) -> Config:
    """`local` holds the model's keys for an engine that `--local` has started."""
    given = {**vars(arguments), **(local or {})}
    model = {key: given[key] for key in _MODEL_KEYS if given.get(key)}
    settings: Json = {key: given[key] for key in ("store", "traces", "no_auth") if given.get(key)}
    if given.get("api_key") is not None:
        if not arguments.api_key.strip():
            raise SetupError("--api-key or THINKGATE_API_KEY is empty; give it a key, or leave it out")
        settings["api_keys"] = [arguments.api_key]
    if arguments.config or (not model and _DEFAULT_FILE.is_file()):
        if model:
            flag = next(iter(model)).replace("_", "-")
            raise SetupError(f"--{flag} does not go with --config; set it for each model in the file")
        config, overrides = read_config(Path(arguments.config or _DEFAULT_FILE)), _from_flags({}, settings)
        if "store" in settings:  # the file's retention and size still hold
            config = config.model_copy(update={"store": config.store.model_copy(update={"url": overrides.store.url})})
        if "traces" in settings:
            config = config.model_copy(
                update={"traces": config.traces.model_copy(update={"keep": overrides.traces.keep})}
            )
        if "no_auth" in settings:
            config = config.model_copy(update={"no_auth": overrides.no_auth})
        return config.model_copy(update={"api_keys": config.api_keys + overrides.api_keys})
    if "upstream" not in model and needs_engine:
        raise SetupError("name an engine with --upstream URL, --config FILE or --local [MODEL]")
    if not model:
        raise SetupError("name a model with --template T, --upstream URL or --config FILE")
    return _from_flags(model, settings)


def store_of(arguments: Namespace) -> StoreConfig:
    """The store that `serve` would use, for a command that needs no model."""
    if arguments.store:
        return _from_flags({}, {"store": arguments.store}).store
    return configure(arguments).store if arguments.config or _DEFAULT_FILE.is_file() else StoreConfig()


def _from_flags(model: Json, settings: Json) -> Config:
    try:
        return Config.model_validate({"models": {EVERY_MODEL: {"upstream": NO_ENGINE} | model}} | settings)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        key = problem["loc"][2 if problem["loc"][0] == "models" else 0]
        raise SetupError(f"--{str(key).replace('_', '-').replace('keys', 'key')}: {describe(problem)}") from None
