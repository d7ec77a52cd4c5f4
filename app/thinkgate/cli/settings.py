"""Turns flags, or the file that they name, into a configuration.

The models come either from a file or from flags, and never from both. The flags for the gateway as a whole are laid
over the file. Flags go through the same schema as a file does, so they get the same checks.
"""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ..config.file import Location, describe, read_config, read_format
from ..config.schema import EVERY_MODEL, Config, StoreConfig
from ..core.errors import SetupError
from ..core.json import Json
from ..engines.listing import DEFAULT_MODEL

NO_ENGINE = "http://engine.invalid"  # This stands in where a command is given only a template or a format.
_MODEL_KEYS = ("upstream", "template", "parser", "engine", "upstream_model", "upstream_key", "tool_calls")
_GATEWAY_KEYS = ("store", "traces", "no_auth")
_DEFAULT_FILE = Path("config.yaml")
_FORMAT_SUFFIXES = (".yaml", ".yml", ".json")


def configure(
    arguments: Namespace, local: Mapping[str, str | None] | None = None, *, needs_engine: bool = True
) -> Config:
    """The configuration that a command is to use. `local` has the model's keys for an engine that `--local` started."""
    given = {**vars(arguments), **(local or {})}
    model = {key: given[key] for key in _MODEL_KEYS if given.get(key)}
    settings: Json = {key: given[key] for key in _GATEWAY_KEYS if given.get(key)}
    if given.get("no_remember_reasoning"):
        settings["remember_reasoning"] = not _is_on("--no-remember-reasoning", given["no_remember_reasoning"])
    api_key = given.get("api_key")
    if api_key is not None:
        if not api_key.strip():
            raise SetupError("--api-key or THINKGATE_API_KEY is empty; give it a key, or leave it out")
        settings["api_keys"] = [api_key]

    if arguments.config:
        if model:
            flag = next(iter(model)).replace("_", "-")
            raise SetupError(f"--{flag} does not go with --config; set it for each model in the file")
        return _from_file(Path(arguments.config), settings)
    if not model and _DEFAULT_FILE.is_file():
        return _from_file(_DEFAULT_FILE, settings)
    if needs_engine and "upstream" not in model:
        raise SetupError("name an engine with --upstream URL, --config FILE or --local [MODEL]")
    if not model:
        raise SetupError("name a model with --template T, --upstream URL or --config FILE")
    if model.get("parser", "").lower().endswith(_FORMAT_SUFFIXES):
        model["parser"] = read_format(Path(model["parser"]))
    return _from_flags(model, settings, given.get("model_name"))


def store_of(arguments: Namespace) -> StoreConfig:
    """The store that `serve` would use, for a command that needs no model."""
    if arguments.store:
        return _from_flags({}, {"store": arguments.store}).store
    if arguments.config or _DEFAULT_FILE.is_file():
        return configure(arguments).store
    return StoreConfig()


def _from_file(path: Path, settings: Json) -> Config:
    """The file's configuration, under the flags. Its keys, and its limits on the store and the traces, still hold."""
    config = read_config(path)
    flags = _from_flags({}, settings)
    changes: Json = {"api_keys": config.api_keys + flags.api_keys}
    if "store" in settings:
        changes["store"] = config.store.model_copy(update={"url": flags.store.url})
    if "traces" in settings:
        changes["traces"] = config.traces.model_copy(update={"keep": flags.traces.keep})
    if "no_auth" in settings:
        changes["no_auth"] = flags.no_auth
    if "remember_reasoning" in settings:
        changes["remember_reasoning"] = flags.remember_reasoning
    return config.model_copy(update=changes)


def _is_on(flag: str, value: object) -> bool:
    """Reads a flag that takes no value, or its variable."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError as invalid:
        raise SetupError(f"{flag}: {describe(invalid.errors()[0])}") from None


def _from_flags(model: Json, settings: Json, name: str | None = None) -> Config:
    """With a `name`, the engine's one model is served under that. Otherwise each is served under the engine's own."""
    models: Json = {EVERY_MODEL: {"upstream": NO_ENGINE} | model}
    if name:
        models = {name: model | {"aliases": [DEFAULT_MODEL]}}
    try:
        return Config.model_validate({"models": models} | settings)
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        raise SetupError(f"{_flag_at(problem['loc'])}: {describe(problem)}") from None


def _flag_at(location: Location) -> str:
    """The flag that gave the value at this place in the configuration."""
    key = location[0]
    if key == "api_keys":
        return "--api-key"
    if key == "models":
        _models, _name, key, *_ = location
    return "--" + str(key).replace("_", "-")
