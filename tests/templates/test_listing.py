"""All of a tool's schema reaches the model, whatever the template's own listing leaves out."""

import pytest

from tests.support.prompts import profile_of, prompt_of, template
from tests.support.samples import CHATML, EXHAUSTIVE, needs_shared, public_templates, tool

REPEATED = "The full JSON Schema"
# It prints signatures: names, plain types, descriptions, enums, and the items of an array if they are short.
SIGNATURES = template(
    before="{% for t in tools or [] %}// {{ t.function.description }}\n{{ t.function.name }}("
    "{% for name, p in t.function.parameters.properties.items() %}"
    "{{ name }}: {{ p.type or 'any' }} {{ p.description }} {{ p.enum }} "
    "{{ p.get('items') if p.get('items') | string | length < 80 }}, {% endfor %})\n{% endfor %}"
)


def crew(name):
    return {"type": "array", "items": {"type": "object", "properties": {name: {"type": "string"}}}}


def booking(**properties):
    offered = tool("book", **properties)
    if "$ref" in str(properties):
        offered["function"]["parameters"]["$defs"] = {"Boat": {"properties": {"keel_depth": {"type": "number"}}}}
    return offered


DROPPED = {
    "keel_depth": {"$ref": "#/$defs/Boat"},
    "neaps": {"anyOf": [{"type": "string", "enum": ["neaps"]}, {"type": "null"}]},
    "boolean": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "the_role_that_each_of_them_has_on_deck": crew("the_role_that_each_of_them_has_on_deck"),
    "4096": {"type": "integer", "maximum": 4096},
}


@pytest.mark.parametrize("word", DROPPED)
def test_what_the_listing_drops_is_repeated_beside_it(word):
    prompt = prompt_of(profile_of(SIGNATURES), tools=[booking(value=DROPPED[word]), tool("clock", zone="string")])
    assert word in prompt and "book(value: " in prompt and prompt.count(REPEATED) == 1


def test_a_dropped_name_is_missed_even_if_the_prompt_has_the_word_elsewhere():
    boat = {"type": "object", "description": "Its name.", "properties": {"name": {}}}
    assert REPEATED in prompt_of(profile_of(SIGNATURES), tools=[booking(boat=boat)])


@pytest.mark.parametrize("schema", [{"type": "string", "description": "A.", "enum": ["a"], "title": "A"}, crew("role")])
def test_a_tool_that_is_printed_whole_is_left_alone(schema):
    assert REPEATED not in prompt_of(profile_of(SIGNATURES), tools=[booking(value=schema)])


def test_only_a_template_that_drops_something_has_the_repair():
    assert "repeats its schema" in str(profile_of(SIGNATURES).capabilities.repairs())
    assert "repeats its schema" not in str(profile_of(CHATML.read_text()).capabilities.repairs())


def test_a_template_that_prints_only_names_has_its_tools_described():
    names = template(before="{% for t in tools or [] %}{{ t.function.name }}{% endfor %}")
    assert "neaps" in prompt_of(profile_of(names), tools=[booking(value=DROPPED["neaps"])])


@needs_shared
@pytest.mark.parametrize("path", public_templates() if EXHAUSTIVE else [], ids=lambda path: path.stem)
def test_a_whole_schema_reaches_the_model_on_a_public_template(path):
    profile = profile_of(path.read_text(encoding="utf-8"))
    assert [word for word in DROPPED if word not in prompt_of(profile, tools=[booking(value=DROPPED[word])])] == []
