"""Real agent libraries finish a tool loop, and run no broken call. They are slow to import, so each test does that."""

from contextlib import suppress

import pytest
from pydantic import BaseModel

from tests.support.client import every_way
from tests.support.samples import hermes

QUESTION = "What is the weather in Oslo?"
RUNS = []


@pytest.fixture
def runs():
    RUNS.clear()
    return RUNS


def weather(city: str) -> str:
    """The weather in a city."""
    RUNS.append(city)
    return f"RESULT for {city}"


async def with_openai_agents(client, is_chat, stream):
    import agents

    model = (agents.OpenAIChatCompletionsModel if is_chat else agents.OpenAIResponsesModel)("m", client)
    agent = agents.Agent(name="a", instructions="Be brief.", model=model, tools=[agents.function_tool(weather)])
    config = agents.RunConfig(tracing_disabled=True)
    if not stream:
        return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
    async for _ in result.stream_events():
        pass
    return result.final_output


def pydantic_agent(client, is_chat, **options):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel if is_chat else OpenAIResponsesModel
    return Agent(model("m", provider=OpenAIProvider(openai_client=client)), **options)


async def with_pydantic_ai(client, is_chat, stream):
    async def drain(_, events):
        async for _ in events:
            pass

    agent = pydantic_agent(client, is_chat, tools=[weather])
    return (await agent.run(QUESTION, event_stream_handler=drain if stream else None)).output


async def with_langchain(client, is_chat, stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="m",
        base_url=str(client.base_url),
        api_key="unused",
        streaming=stream,
        use_responses_api=not is_chat,
        max_retries=0,
    )
    result = await create_agent(model, [weather], system_prompt="Be brief.").ainvoke({"messages": [("user", QUESTION)]})
    return str(result["messages"][-1].text)


@every_way
@pytest.mark.parametrize("library", [with_openai_agents, with_pydantic_ai, with_langchain])
async def test_a_tool_loop(client, engine, library, way):
    turns = f"<think>THOUGHT</think>{hermes('weather', city='Oslo')}", "<think>Known.</think>Sunny."
    engine.always_writes(lambda prompt: turns["RESULT" in prompt])
    assert await library(client, way.startswith("chat"), way.endswith("stream")) == "Sunny."
    assert "RESULT for Oslo" in engine.prompts[-1]
    assert engine.prompts[-1].count("THOUGHT") == 1  # on Chat, only pydantic-ai sends it back itself


@pytest.mark.parametrize("is_chat", [True, False], ids=["chat", "responses"])
@pytest.mark.parametrize("library", [with_openai_agents, with_pydantic_ai, with_langchain])
async def test_a_streamed_call_that_does_not_end_is_never_run(start, engine, runs, library, is_chat):
    client, whole = await start(strict_tools="none"), hermes("weather", city="Oslo")
    for text, ending in [
        (whole[: whole.index("lo")], {"finish": "length"}),
        (whole[: whole.index("}")], {"finish": "length"}),
        (whole[: whole.index("lo")], {"drop": True}),
        (whole.replace("Oslo", 'Os"old" lo'), {}),
        (whole, {}),
    ]:
        script = engine.writes(text, **ending)
        with suppress(Exception):  # each library has its own errors for these
            await library(client, is_chat, stream=True)
        assert script.sent and runs == ["Oslo"] * (text == whole)


@pytest.mark.parametrize("is_chat", [True, False])
async def test_structured_output_through_a_required_call(client, engine, is_chat):
    class WeatherReport(BaseModel):
        degrees: int

    engine.always_writes(f"<think>Why.</think>{hermes('final_result', degrees=18)}")
    result = await pydantic_agent(client, is_chat, output_type=WeatherReport).run(QUESTION)
    assert result.output == WeatherReport(degrees=18)
