"""Each image gets one placeholder in the prompt, whatever the template makes of it."""

import pytest

from tests.support.pictures import BLUE, RED, image, looking_at
from tests.support.prompts import past_call, profile_of, template
from tests.support.samples import HELLO, SHARED, WEATHER, needs_shared
from thinkgate.cli.offline import render_offline
from thinkgate.core.errors import ApiError
from thinkgate.dialects.chat.decode import ChatBody, decode
from thinkgate.engines.local import _projector_of

LOOP = [
    *looking_at(RED),
    {"role": "assistant", "tool_calls": [past_call("a", "weather")]},
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "Taken."}, image(BLUE)]},
]
PARTS = "{% for p in m.content %}{{ p.text or '<|picture|>' }}{% endfor %}"
ONLY_USERS = f"{{% if m.content is string or m.role != 'user' %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}"


def prompt_of(profile, messages):
    return render_offline(profile, decode(ChatBody(messages=messages, tools=[WEATHER])))


def test_an_image_that_a_result_cannot_hold_follows_it():
    text = prompt_of(profile_of(template(turn=ONLY_USERS)), LOOP).text
    assert (
        "Taken.[An image, which is in the next message.]<|stop|><|user|>The images from the tool results:<|picture|>"
        in text
    )


def test_a_template_that_takes_only_text_needs_a_placeholder_from_the_operator():
    with pytest.raises(ApiError, match="prints no placeholder"):
        prompt_of(profile_of(template()), looking_at(RED))
    profile = profile_of(template(), image_placeholder="<IMG>\n")
    assert prompt_of(profile, looking_at(RED, question="Is <IMG> a tag?")).text.count("<IMG>") == 1


def test_a_template_that_leaves_an_image_out_is_an_error():
    last_only = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% elif loop.last %}}{PARTS}{{% endif %}}"
    with pytest.raises(ApiError, match="does not print all"):
        prompt_of(
            profile_of(template(turn=last_only)), [*looking_at(RED), {"role": "assistant", "content": "Red."}, *HELLO]
        )


@needs_shared
@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("Qwen3.5-4B", "<|image_pad|>"),
        ("google-gemma-3-it", "<start_of_image>"),
        ("google-gemma-4-31B-it-current", "<|image|>"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "[IMG]"),
        ("Kimi-K2.5", "<|media_pad|>"),
        ("thinkingmachines-Inkling", "<|content_image|>"),
    ],
)
def test_public_templates(name, marker):
    prompt = prompt_of(profile_of((SHARED / "templates" / f"{name}.jinja").read_text()), LOOP)
    assert prompt.text.count(marker) == len(prompt.images) == 2 and "Taken." in prompt.text


@pytest.mark.parametrize(
    ("others", "found"),
    [
        (["mmproj-Sea-2B-f16.gguf", "Sky-2B-Q8_0.gguf"], "mmproj-Sea-2B-f16.gguf"),
        (["mmproj-F16.gguf", "Sea-2B-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "Sky-2B-Q8_0.gguf"], None),
        (["Sky-2B.mmproj-Q8_0.gguf"], None),
    ],
)
def test_a_local_gguf_file_gets_its_own_projector(tmp_path, others, found):
    for name in ("Sea-2B-Q4_K_M.gguf", *others):
        (tmp_path / name).touch()
    assert _projector_of(tmp_path / "Sea-2B-Q4_K_M.gguf") == (found and tmp_path / found)
