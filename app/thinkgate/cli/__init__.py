"""The command line: its commands and their flags.

A flag wins over its variable in the environment, which wins over its default. A command's module is imported only
when that command runs, so that `--help` and the offline commands do not load the server.
"""

import argparse
import logging
import os
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Any

from ..core.errors import ApiError, SetupError
from .logs import start_logging

_DESCRIPTION = "The command line. Each flag can also be set as THINKGATE_<FLAG>."
_DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM3-3B"
_INTERRUPTED = 130  # the exit status that shells give after Ctrl+C
_PIPE_CLOSED = 141  # and the one that they give a program whose reader has left, as `head` does

# Each command's module, and its function there.
_COMMANDS = {
    "serve": (".serve", "run"),
    "check": (".check", "run"),
    "render": (".offline", "run_render"),
    "parse": (".offline", "run_parse"),
    "trace": (".trace", "run"),
    "client": (".client", "run"),
}
_OWN_FLAGS = ("--help", "--version")  # Any other flag with no command before it is for `serve`.
_CLIENTS = ("claude-code", "codex", "opencode")
_SOURCES = ("config", "upstream", "local")  # Only one of these flags may say where the models are.
_FLAGS: dict[str, dict[str, Any]] = {
    "config": {"metavar": "FILE", "help": "a YAML file with any number of models and engines"},
    "upstream": {"metavar": "URL", "help": "a running engine"},
    "local": {
        "metavar": "MODEL",
        "nargs": "?",
        "const": _DEFAULT_LOCAL_MODEL,
        "help": f"also start an engine: a Hugging Face id, a folder or a .gguf file (default: {_DEFAULT_LOCAL_MODEL})",
    },
    "template": {
        "metavar": "T",
        "help": "a .jinja, .json or .gguf file, a model folder, or a Hugging Face id such as owner/name@revision or "
        "owner/name-GGUF:Q4_K_M (default: ask the engine)",
    },
    "parser": {"metavar": "P", "help": "a format's name, or a .yaml file of one (default: found from the template)"},
    "engine": {"metavar": "KIND", "help": "the engine's kind (default: ask it)"},
    "upstream-model": {"metavar": "NAME", "help": "the engine's name for the model"},
    "upstream-key": {"metavar": "KEY", "help": "the engine's API key"},
    "tool-calls": {"metavar": "MODE", "help": "incremental or whole (default: whole on Messages, else incremental)"},
    "api-key": {"metavar": "KEY", "help": "the key that clients must send"},
    "no-auth": {"action": "store_const", "const": True, "help": "serve anyone, at any address and under any name"},
    "store": {"metavar": "URL", "help": "where responses are stored: a file, a redis:// URL or none"},
    "no-remember-reasoning": {"action": "store_const", "const": True, "help": "keep no reasoning of tool loops"},
    "traces": {"metavar": "WHICH", "help": "which requests to record: none (default), failures or all"},
    "host": {"default": "127.0.0.1", "help": "default: 127.0.0.1"},
    "port": {"type": int, "default": 8080, "help": "default: 8080"},
    "workers": {"type": int, "default": 1, "help": "server processes (default: 1)"},
    "log-level": {"default": "info", "help": "debug, info (default), warning or error"},
    "model": {"metavar": "NAME", "help": "which model, where there are several"},
    "url": {"default": "http://127.0.0.1:8080", "help": "the running gateway (default: http://127.0.0.1:8080)"},
    "context-size": {"type": int, "metavar": "TOKENS", "help": "for the client to use (default: all of the model's)"},
}
_MODEL_FLAGS = ("config", "upstream", "template", "parser", "engine", "upstream-model", "upstream-key")


def main(argv: list[str] | None = None) -> None:
    if argv is None:
        argv = sys.argv[1:]
    if argv and argv[0].startswith("--") and argv[0] not in _OWN_FLAGS:  # as in `docker run thinkgate --upstream URL`
        argv = ["serve", *argv]
    # Reading the flags may already log a warning, so the command is taken from the first word.
    is_server = argv[:1] == ["serve"]
    start_logging(as_json=is_server and not sys.stderr.isatty())
    arguments = _arguments(argv)
    module, function = _COMMANDS[arguments.command]
    try:
        run = getattr(import_module(module, __package__), function)
        sys.exit(run(arguments))
    except (SetupError, ApiError) as error:
        sys.exit(f"thinkgate: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        # Python flushes standard output as it exits, and would complain of the pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_PIPE_CLOSED)


def _arguments(argv: list[str]) -> argparse.Namespace:
    cli = _argument_parser()
    arguments = cli.parse_args(argv)
    sources = [name for name in _SOURCES if hasattr(arguments, name)]
    # A flag for one source replaces whichever source the environment names.
    if not any(getattr(arguments, name) for name in sources):
        for name in sources:
            setattr(arguments, name, _from_environment(name))
    given = [f"--{name}" for name in sources if getattr(arguments, name)]
    if len(given) > 1:
        cli.error(f"{' and '.join(given)} cannot be used together")
    return arguments


def _argument_parser() -> argparse.ArgumentParser:
    cli = argparse.ArgumentParser(prog="thinkgate", description=_DESCRIPTION)
    cli.add_argument("--version", action="version", version=version("thinkgate"))
    commands = cli.add_subparsers(dest="command", required=True)

    serve = commands.add_parser(
        "serve", help="run the gateway (the default, if a flag comes first)", epilog=_DESCRIPTION
    )
    _add_flags(serve, *_MODEL_FLAGS, "local", "tool-calls", "api-key", "no-auth", "store", "traces")
    _add_flags(serve, "no-remember-reasoning", "host", "port", "workers", "log-level")

    check = commands.add_parser("check", help="report what the gateway makes of a template and an engine")
    _add_flags(check, *_MODEL_FLAGS, "model")
    check.add_argument("--no-engine", action="store_true", help="ask no engine, and check all that needs none")

    render = commands.add_parser("render", help="print the prompt for a request")
    render.add_argument("request", help="a request's body as JSON, in any of the three APIs; - for standard input")
    _add_flags(render, *_MODEL_FLAGS, "model")
    render.add_argument("--jsonl", action="store_true", help="each line is a body (default for a .jsonl file)")
    render.add_argument(
        "--no-generation-prompt", action="store_true", help="the conversation is finished, for training"
    )

    parse = commands.add_parser("parse", help="turn raw model text into the assistant message")
    parse.add_argument("file", nargs="?", default="-", help="the model's text (default: standard input)")
    _add_flags(parse, *_MODEL_FLAGS, "model")
    parse.add_argument("--jsonl", action="store_true", help='each line has a "text" (default for a .jsonl file)')
    parse.add_argument("--request", metavar="FILE", help="the request it answers, for its tools and thinking mode")
    parse.add_argument("--thinking", choices=("open", "closed"), help="how the prompt ended, in place of a template")
    parse.add_argument("--cut", action="store_true", help="the token limit ended the text")
    parse.add_argument("--case", metavar="FILE", help="replay a file from `trace --case`, in place of all the above")

    trace = commands.add_parser("trace", help="print what was recorded of a request")
    trace.add_argument("id", help="the request's id, or its reply's")
    _add_flags(trace, "config", "store")
    trace.add_argument("--json", action="store_true", help="print all of it as JSON")
    trace.add_argument("--case", metavar="FILE", help="write a small file for a bug report, which `parse` replays")

    about_keys = "If the gateway has keys, put yours in THINKGATE_API_KEY."
    client = commands.add_parser("client", help="print a coding agent's settings for a model", epilog=about_keys)
    client.add_argument("name", choices=_CLIENTS, help="the agent")
    _add_flags(client, "url", "model", "context-size")
    return cli


def _add_flags(command: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        action = command.add_argument(f"--{name}", **_FLAGS[name])
        if name == "api-key":  # An empty one is a mistake to report, where other empty variables count as unset.
            action.default = os.environ.get("THINKGATE_API_KEY")
        elif name not in _SOURCES:
            action.default = _from_environment(name) or action.default


def _from_environment(name: str) -> str | None:
    variable = "THINKGATE_" + name.upper().replace("-", "_")
    value = os.environ.get(variable, "")
    if name == "port" and value.startswith("tcp://"):
        message = "warning: THINKGATE_PORT=%s is ignored: Kubernetes sets it for a Service named thinkgate"
        logging.getLogger("thinkgate").warning(message, value)
        return None
    return value or None
