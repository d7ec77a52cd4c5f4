"""The canitoolcall corpus, judged by its own checks, with the text whole, by character, and split in two."""

import re
from random import Random

import pytest
from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult

from tests.support.parsing import events_of
from tests.support.samples import EXHAUSTIVE
from thinkgate_parsers import fold
from thinkgate_parsers._format.description import MarkerPair, find_format

FAMILIES = load_families()
# The fixtures name a model but bring no template, so the test has to say which format each one writes.
FORMAT_OF = {
    r"V3-0324": "deepseek-v3",
    r"V3\.1": "deepseek-v31",
    r"V3\.2": "deepseek-v32",
    r"V4\.1": "deepseek-v41",
    r"V4": "deepseek-v4",
    r"gemma-4": "gemma4",
    r"GLM": "glm",
    r"gpt-oss": "harmony",
    r"Kimi-K3": "kimi-k3",
    r"Kimi": "kimi-k2",
    r"Llama-3": "llama3-json",
    r"Llama-4": "pythonic",
    r"Mistral-7B": "mistral-json",
    r"mistralai": "mistral",
    r"Qwen3-\d": "hermes",
    r"Qwen": "qwen-xml",
}
# It wants a space dropped that another fixture, with the same model and prompt, wants kept.
CONTRADICTED = "gemma4/vllm-text-before-call"


def setting(fixture):
    model = fixture.models[0]
    format = find_format(next(name for pattern, name in FORMAT_OF.items() if re.search(pattern, model)))
    if "Magistral-Small-2506" in model:
        format = format.model_copy(update={"reasoning": MarkerPair(open="<think>", close="</think>")})
    prompt = fixture.generation_prompt
    if prompt is None and re.search(r"GLM-4\.7|GLM-5|K2\.6|K3", model):
        prompt = (format.reasoning.close if fixture.thinking is False else format.reasoning.open)[0]
    return format, prompt or ""


@pytest.mark.parametrize("fixture", load_fixtures(), ids=lambda fixture: fixture.id)
def test_fixture(fixture):
    format, prompt = setting(fixture)
    text = fixture.raw_output

    def parse(pieces):
        message = fold(events_of(pieces, format, prompt=prompt, tools=fixture.tools, cut="truncated" in fixture.tags))
        calls = tuple(ParsedToolCall(call.name, call.arguments) for call in message.calls)
        return ParseResult(message.content or None, message.reasoning or None, calls, None)

    whole = parse([text])
    rows = run_checks(fixture, FAMILIES[fixture.family], Observation(whole, {"token": parse(text)}))
    assert case_status(rows).value == ("soft_pass" if fixture.id == CONTRADICTED else "pass"), rows
    places = range(1, len(text))
    for at in places if EXHAUSTIVE else Random(fixture.id).sample(places, min(len(places), 8)):
        assert parse([text[:at], text[at:]]) == whole
