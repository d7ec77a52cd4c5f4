"""`thinkgate check`: says what the gateway makes of each model, and tries one real call.

A problem with a model is printed and counted, and the check goes on to the next. The call takes the same way through
the pipeline as a client's request does.
"""

import asyncio
import json
import os
from argparse import Namespace
from contextlib import aclosing

from thinkgate_parsers import Format
from thinkgate_parsers.integration import starting_mode

from ..config.schema import EVERY_MODEL, Config, ModelConfig
from ..core.errors import ApiError, SetupError
from ..core.events import Raw, message_of
from ..core.limits import Claim, MemoryBudget
from ..core.request import Request, Sampling, TextPart, ThinkingOptions, Tool, Turn
from ..models.registry import Model, ModelRegistry
from ..pipeline.generation import Generation
from ..sources.files import load_source
from ..store.responses import Store
from ..templates.probing import sample_tool
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from .settings import NO_ENGINE, configure

# Why a format was chosen, by the basis of its detection.
_WHY = {
    "named": "it is named in the configuration",
    "read back": "it reads back the calls that the template prints",
    "learned": "no built-in format fits, and this one reads back fresh samples of the template's calls",
    "mentioned": "the template prints past calls wrongly or not at all, but it mentions this format's markers",
    "unknown": "the template prints calls, but no format reads them back",
    "fallback": "the template shows no call syntax, so the gateway teaches the model this one",
}
_QUESTION = [Turn("user", (TextPart("Use the tool to get the weather in Paris."),))]
_TOOLS = (Tool(sample_tool("get_weather", {"city": ""})["function"]),)
_SHOWN_OF_PROMPT = 80  # characters from its end
_SHOWN_OF_REPLY = 600


class _CheckReport:
    """The printed report, and how many problems it has named."""

    def __init__(self) -> None:
        self.problems = 0
        self.found_engine_down = False

    def line(self, topic: str, text: str) -> None:
        print(f"  {topic:<14}{text}", flush=True)

    def problem(self, text: object) -> None:
        self.problems += 1
        self.line("PROBLEM", str(text))


def run(arguments: Namespace) -> int:
    config = configure(arguments, needs_engine=False)
    names = [name for name in config.models if arguments.model in (None, name) or name == EVERY_MODEL]
    if not names:
        raise SetupError(f"the config has no model '{arguments.model}'; it has {', '.join(config.models)}")
    report = _CheckReport()
    for name in names:
        settings = config.models[name]
        alone = config.model_copy(update={"models": {name: settings}})
        asyncio.run(_check(alone, name, settings, report, asks_engine=not arguments.no_engine))
    if _has_a_store(config) and not arguments.no_engine:
        asyncio.run(_check_store(config, report))

    if report.problems == 0:
        print("\nNo problems found.")
    elif report.problems == 1:
        print("\n1 problem found.")
    else:
        print(f"\n{report.problems} problems found.")
    if arguments.no_engine:
        print("No engine was asked, so none was checked.")
    if report.found_engine_down:
        print("To check only what needs no running engine, add --no-engine.")
    return min(report.problems, 1)


async def _check(config: Config, name: str, settings: ModelConfig, report: _CheckReport, *, asks_engine: bool) -> None:
    """Checks one entry of `models`: on its engine if that is asked and answers, and else by its template alone."""
    has_engine = settings.upstream != NO_ENGINE
    if name != EVERY_MODEL:
        print(name)
    elif has_engine:
        print(settings.upstream)
    elif settings.template or isinstance(settings.parser, str):
        print(settings.template or settings.parser)
    try:
        if has_engine and asks_engine and await _check_live(config, report):
            return
        if settings.template:
            profile = build_profile(load_source(settings.template), settings)
            _describe(profile, profile.problems(), report)
        if not has_engine and not settings.template:
            report.problem("there is nothing to check without --template or --upstream")
        elif not settings.template:
            report.line("not checked", "anything but its settings, since its template comes from its engine")
        elif has_engine:
            report.line("not checked", "the engine, whether it can be shown images, and a live call")
    except (SetupError, ApiError) as error:
        report.problem(error)


def _has_a_store(config: Config) -> bool:
    """Whether it names Redis, or a file that exists. A check makes no file, since the gateway may be another user."""
    url = config.store.url or "none"
    return "://" in url or (url != "none" and os.path.exists(url))  # noqa: PTH110 (Path.exists may raise)


async def _check_store(config: Config, report: _CheckReport) -> None:
    print("store")
    store = Store(config.store, config.traces)
    trouble = await store.trouble()
    await store.close()
    if trouble:
        report.problem(trouble)
    else:
        report.line("state", "it works")


async def _check_live(config: Config, report: _CheckReport) -> bool:
    """Checks each model on its engine, and says whether the engine answered."""
    models = ModelRegistry(config)
    try:
        await models.refresh()
        chats = [(model, await model.for_chat()) for model in models.known().values()]
    except ApiError as error:
        report.problem(error)
        if error.code == "engine_unavailable":
            report.found_engine_down = True
        return False
    else:
        for model, chat in chats:
            engine = chat.engine
            report.line("engine", f"{engine.kind}, serving {engine.model}, context {engine.context_size or 'unknown'}")
            _describe(chat.profile, chat.problems(), report)
            why_no_images = await chat.vision.fault()
            if why_no_images:
                report.line("images", f"no: {why_no_images}")
            else:
                report.line("images", "yes")
            if not chat.problems():
                await _try_call(model, config, report)
        return True
    finally:
        await models.close()


def _describe(profile: TemplateProfile, problems: list[str], report: _CheckReport) -> None:
    """Reports what is known of a template."""
    detection = profile.detection
    format = profile.format
    report.line("template", profile.source.origin)
    report.line("format", f"{detection.name}: {_WHY[detection.basis]}")
    if format.channels:
        report.line("reasoning", "in messages of its own")
    elif format.reasoning:
        report.line("reasoning", f"between {format.reasoning.open[0]!r} and {format.reasoning.close[0]!r}")
    else:
        report.line("reasoning", "none")
    for label, thinking in (("thinking on", True), ("thinking off", False)):
        request = Request("", [Turn("user", (TextPart("Hello"),))], thinking=ThinkingOptions(thinking))
        prompt = render(profile, request).text
        mode = starting_mode(prompt, format).value
        _, _, ending = prompt.rpartition("Hello")
        report.line(label, f"{mode}; the prompt ends {ending[-_SHOWN_OF_PROMPT:]!r}")
    if profile.thinking_kwargs.efforts:
        report.line("efforts", ", ".join(profile.thinking_kwargs.efforts.values()))
    for repair in profile.capabilities.repairs() or ["none needed"]:
        report.line("repair", repair)
    report.line("tool loop", _describe_loops(profile))
    if detection.basis == "learned":
        print(f"\n    # To fix this format in place, paste it under the model in config.yaml.\n{as_yaml(format)}")
    for problem in problems:
        report.problem(problem)


def _describe_loops(profile: TemplateProfile) -> str:
    """Whether each prompt of a tool loop begins with the one before, which keeps the engine's cache."""
    if profile.loop_break:
        return f"a prompt does not begin with the one before, so the engine reads a part again: {profile.loop_break}"
    if profile.expects_thought and profile.capabilities.reasoning == "dropped":
        return "each prompt begins with the one before, but a reply that has reasoning is read again without it"
    return "each prompt begins with the one before"


def as_yaml(format: Format) -> str:
    """The format as a `parser:` entry. Strings are in double quotes, where newlines can be seen."""

    def inline(value: object) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {inline(member)}" for key, member in value.items()) + "}"
        if isinstance(value, tuple):
            return "[" + ", ".join(map(inline, value)) + "]"
        return json.dumps(value, ensure_ascii=False)

    lines = ["    parser:"]
    for key, value in format.model_dump(exclude_defaults=True).items():
        lines.append(f"      {key}: {inline(value)}")
    return "\n".join(lines)


async def _try_call(model: Model, config: Config, report: _CheckReport) -> None:
    """Asks the model for a call, and shows its raw text if none is found in it."""
    thinking = ThinkingOptions(enabled=False, budget=512)  # The budget is for a model that cannot stop thinking.
    request = Request(
        model.name,
        _QUESTION,
        _TOOLS,
        sampling=Sampling(temperature=0),
        thinking=thinking,
        max_tokens=1024,
        inspected=True,
    )
    claim = Claim(MemoryBudget(config.limits.in_flight_bytes))
    try:
        generation = await Generation.prepare(model, request, config.limits, claim)
        async with aclosing(generation.batches()) as batches:
            events = [event async for _, batch in batches for event in batch]
    except ApiError as error:
        report.problem(error)
        return
    calls = message_of(events).calls
    if calls:
        report.line("live call", f"{calls[0].name} {calls[0].arguments}")
    else:
        raw = "".join(event.text for event in events if isinstance(event, Raw))
        ending = raw[-_SHOWN_OF_REPLY:]
        report.problem(f"the model was asked for a tool call, and none was found in what it wrote: {ending!r}")
