"""`thinkgate check`: says what the gateway makes of each model, and tries one real call."""

import asyncio
import json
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
from ..templates.probing import sample_tool
from ..templates.profile import TemplateProfile, build_profile
from ..templates.rendering import render
from .settings import NO_ENGINE, configure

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


class CheckReport:
    """The printed report, and how many problems it has named."""

    def __init__(self) -> None:
        self.problems = 0

    def line(self, topic: str, text: str) -> None:
        print(f"  {topic:<14}{text}", flush=True)

    def problem(self, text: object) -> None:
        self.problems += 1
        self.line("PROBLEM", str(text))


def run(arguments: Namespace) -> int:
    config, report = configure(arguments, needs_engine=False), CheckReport()
    chosen = {
        name: model for name, model in config.models.items() if arguments.model in (None, name) or name == EVERY_MODEL
    }
    if not chosen:
        raise SetupError(f"the config has no model '{arguments.model}'; it has {', '.join(config.models)}")
    for name, settings in chosen.items():
        asyncio.run(_check(config.model_copy(update={"models": {name: settings}}), name, settings, report))
    print(
        f"\n{report.problems} problem{'s' * (report.problems != 1)} found."
        if report.problems
        else "\nNo problems found."
    )
    return 1 if report.problems else 0


async def _check(config: Config, name: str, settings: ModelConfig, report: CheckReport) -> None:
    has_engine = settings.upstream != NO_ENGINE
    print(name if name != EVERY_MODEL else settings.upstream if has_engine else settings.template or settings.parser)
    try:
        if has_engine and await _check_live(config, report):
            return
        if settings.template:
            profile = build_profile(load_source(settings.template), settings)
            _describe(profile, profile.problems(), report)
        elif not has_engine:
            report.problem("there is nothing to check without --template or --upstream")
    except (SetupError, ApiError) as error:
        report.problem(error)


async def _check_live(config: Config, report: CheckReport) -> bool:
    """Checks each model on its engine, and says whether the engine answered."""
    models = ModelRegistry(config)
    try:
        await models.refresh()
        chats = [(model, await model.for_chat()) for model in models.known().values()]
    except ApiError as error:
        report.problem(error)
        return False
    else:
        for model, chat in chats:
            engine = chat.engine
            report.line("engine", f"{engine.kind}, serving {engine.model}, context {engine.context_size or 'unknown'}")
            _describe(chat.profile, chat.problems(), report)
            report.line("images", f"no: {fault}" if (fault := await chat.vision.fault()) else "yes")
            if not chat.problems():
                await _try_call(model, config, report)
        return True
    finally:
        await models.close()


def _describe(profile: TemplateProfile, problems: list[str], report: CheckReport) -> None:
    detection, format = profile.detection, profile.format
    report.line("template", profile.source.origin)
    report.line("format", f"{detection.name}: {_WHY[detection.basis]}")
    markers = format.reasoning
    between = f"between {markers.open[0]!r} and {markers.close[0]!r}" if markers else "none"
    report.line("reasoning", "in messages of its own" if format.channels else between)
    for label, thinking in (("thinking on", True), ("thinking off", False)):
        prompt = render(
            profile, Request("", [Turn("user", (TextPart("Hello"),))], thinking=ThinkingOptions(thinking))
        ).text
        mode = starting_mode(prompt, format).value
        report.line(label, f"{mode}; the prompt ends {prompt.rpartition('Hello')[2][-80:]!r}")
    if profile.thinking_kwargs.efforts:
        report.line("efforts", ", ".join(profile.thinking_kwargs.efforts.values()))
    for repair in profile.capabilities.repairs() or ["none needed"]:
        report.line("repair", repair)
    if detection.basis == "learned":
        print(f"\n    # To fix this format in place, paste it under the model in config.yaml.\n{as_yaml(format)}")
    for problem in problems:
        report.problem(problem)


def as_yaml(format: Format) -> str:
    """The format as a `parser:` entry. Strings are in double quotes, where newlines can be seen."""

    def plain(value: object) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key}: {plain(member)}" for key, member in value.items()) + "}"
        if isinstance(value, tuple):
            return "[" + ", ".join(map(plain, value)) + "]"
        return json.dumps(value, ensure_ascii=False)

    fields = format.model_dump(exclude_defaults=True)
    return "\n".join(["    parser:", *(f"      {key}: {plain(value)}" for key, value in fields.items())])


async def _try_call(model: Model, config: Config, report: CheckReport) -> None:
    thinking = ThinkingOptions(enabled=False, budget=512)
    request = Request(
        model.name,
        _QUESTION,
        _TOOLS,
        sampling=Sampling(temperature=0),
        thinking=thinking,
        max_tokens=1024,
        inspected=True,
    )
    try:
        generation = await Generation.prepare(
            model, request, config.limits, Claim(MemoryBudget(config.limits.in_flight_bytes))
        )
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
        report.problem(f"the model was asked for a tool call, and none was found in what it wrote: {raw[-600:]!r}")
