"""What the model is shown of a request to Anthropic's Messages API."""

import anthropic
import pytest

from tests.support.messages import WEATHER_TOOL, Asker, sdk_for, text, tool_loop, user
from tests.support.pictures import RED
from tests.support.samples import CHATML, HELLO

DEFERRED = [WEATHER_TOOL, {"name": "tides", "description": "Neaps", "input_schema": {}, "defer_loading": True}]
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED.partition(",")[2]}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


@pytest.fixture
def prompt_of(stack, start, engine):
    async def prompt_of(messages=HELLO, settings=None, **fields):
        await Asker(await stack.enter_async_context(sdk_for(await start(**settings or {}))))(messages, **fields)
        return engine.prompts[-1]

    return prompt_of


def system(*content, **fields):
    return {"role": "system", "content": [*content], **fields}


async def test_neither_the_billing_line_nor_a_late_system_message_breaks_the_prefix(prompt_of):
    def billed(code):
        return [text(f"x-anthropic-billing-header: cc_version=2.1; cch={code};"), text("Be brief.")]

    opening = [user(text("Hello") | {"cache_control": {"type": "ephemeral"}}), system(text("It is late."))]
    first = await prompt_of(opening, system=billed(1))
    later = [*HELLO, {"role": "system", "content": "It is late."}, {"role": "assistant", "content": "Hi"}, *HELLO]
    assert (await prompt_of(later, system=billed(2))).startswith(first)
    assert "billing" not in first and first.index("Be brief.") < first.index("Hello") < first.index("It is late.")


async def test_a_result_whose_status_is_failed_is_an_error(prompt_of):
    endings = {"status": "failed"}, {"is_error": True}, {"status": "completed"}
    failed, error, completed = [await prompt_of(tool_loop(text("No port"), **ending)) for ending in endings]
    assert failed == error and "The tool failed." in failed and "The tool failed." not in completed


async def test_a_system_message_can_last_for_one_turn(prompt_of):
    once = [*HELLO, system(text("Only now."), clear_at="next_user_message")]
    assert "Only now." in await prompt_of(once)
    assert "Only now." not in await prompt_of([*once, {"role": "assistant", "content": "Hi"}, *HELLO])


async def test_results_alone_add_no_user_turn_and_a_failure_is_marked(prompt_of):
    prompt = await prompt_of(tool_loop(text("No such port."), is_error=True))
    assert prompt.count("<|im_start|>user") == 1 and "tool\nThe tool failed.\nNo such port.<|im_end|>" in prompt


async def test_text_beside_a_result_comes_after_it(prompt_of):
    *past, last = tool_loop(text("Rain"))
    prompt = await prompt_of([*past, user(text("And Wick?"), *last["content"])])
    assert "tool\nRain<|im_end|>\n<|im_start|>user\nAnd Wick?" in prompt


@pytest.mark.parametrize(
    ("messages", "is_shown"),
    [
        (HELLO, False),
        (tool_loop({"type": "tool_reference", "tool_name": "tides"}), True),
        (tool_loop(text("Low"), name="tides"), True),
        ([*HELLO, system({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "tides"}})], True),
    ],
    ids=["unnamed", "found", "called", "added"],
)
async def test_a_deferred_tool_is_shown_once_it_is_named(prompt_of, messages, is_shown):
    assert ("Neaps" in await prompt_of(messages, tools=DEFERRED)) is is_shown


async def test_a_system_message_can_replace_a_tool(prompt_of):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": DEFERRED[1]}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    prompt = await prompt_of([*HELLO, system(added, removed)], tools=[WEATHER_TOOL])
    assert "Neaps" in prompt and "weather" not in prompt


async def test_documents_search_results_and_examples_reach_the_model(prompt_of):
    plain = {"type": "document", "title": "Almanac", "context": "1901", "source": {"type": "text", "data": "Springs"}}
    nested = {"type": "document", "source": {"type": "content", "content": [text("Slack water")]}}
    found = {"type": "search_result", "title": "Ports", "source": "ports.example", "content": [text("Oban")]}
    tools = [WEATHER_TOOL | {"input_examples": [{"city": "Wick"}]}]
    prompt = await prompt_of([user(plain, nested, found)], tools=tools)
    assert "Almanac\n1901\nSprings\nSlack water\nPorts\nports.example\nOban" in prompt and "Wick" in prompt


@pytest.mark.parametrize("messages", [[user(PICTURE)], tool_loop(PICTURE)], ids=["question", "result"])
async def test_an_image_reaches_the_engine(prompt_of, engine, messages):
    assert "<|image|>" in await prompt_of(messages) and engine.requests[-1]["images"] == [RED]


async def test_a_pdf_from_a_tool_becomes_a_note(prompt_of):
    assert "The tool returned file data" in await prompt_of(tool_loop(PDF))


@pytest.mark.parametrize(
    ("thinking", "ending"),
    [({"type": "adaptive"}, "<think>\n"), ({"type": "disabled"}, "</think>\n\n"), (None, "</think>\n\n")],
    ids=str,
)
async def test_an_effort_alone_does_not_turn_thinking_on(prompt_of, thinking, ending):
    assert (await prompt_of(thinking=thinking, output_config={"effort": "high"})).endswith(ending)


async def test_a_model_that_always_thinks_keeps_the_effort(prompt_of, tmp_path):
    (path := tmp_path / "t.jinja").write_text(
        "Effort: {{ reasoning_effort }}" + CHATML.read_text().replace("enable_thinking", "none")
    )
    assert "Effort: high" in await prompt_of(settings={"template": str(path)}, output_config={"effort": "high"})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "weather"}]}, "input_schema"),
        ({"tools": [WEATHER_TOOL] * 2}, "same name"),
        ({"mcp_servers": [{"name": "docs"}]}, "mcp_servers"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"messages": tool_loop(text("Half"), status="running")}, r"messages\[2\].content\[0\].status"),
        ({"tool_choice": {"type": "tool", "name": "nothing"}}, "nothing"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [system()]}, "any content"),
        ({"messages": [user(PDF)]}, "file data"),
        ({"messages": [user({"type": "text"})]}, r"messages\[0\].content\[0\]"),
        ({"messages": [{"role": "assistant", "content": [{"type": "server_tool_use"}]}]}, "server_tool_use"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(prompt_of, engine, fields, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
        await prompt_of(**fields)
    assert refusal.value.body["error"]["type"] == "invalid_request_error" and not engine.requests


async def test_a_final_assistant_message_is_continued_unless_it_has_a_call(prompt_of):
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    continued = await prompt_of([*HELLO, {"role": "assistant", "content": [text("I will")]}])
    finished = await prompt_of([*HELLO, {"role": "assistant", "content": [text("I will"), call]}])
    assert continued.endswith("I will")
    assert "</tool_call><|im_end|>\n<|im_start|>assistant\n" in finished
