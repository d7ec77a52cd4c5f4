"""Profiles and prompts, with no server."""

import json

from thinkgate.config.schema import ModelConfig
from thinkgate.core.prompt import TemplateSource
from thinkgate.dialects.chat.decode import ChatBody, decode
from thinkgate.templates.probing import Prober
from thinkgate.templates.profile import build_profile
from thinkgate.templates.rendering import render
from thinkgate_parsers._format.description import find_format
from thinkgate_parsers._infer.learning import learn_format
from thinkgate_parsers._infer.samples import TemplateSamples

from .samples import HELLO

SHOW_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"


def profile_of(text, special_tokens=(), **settings):
    return build_profile(
        TemplateSource("a test", text, special_tokens=special_tokens),
        ModelConfig(upstream="http://127.0.0.1:1", **settings),
    )


def prompt_of(profile, messages=HELLO, **fields):
    return render(profile, decode(ChatBody(model="m", messages=messages, **fields))).text


def template(calls="", *, turn="{{ m.content }}", before=SHOW_TOOLS, tail=""):
    """`calls` is printed for a message that has some; inside it, they are `calls`."""
    return (
        f"{before}{{% for m in messages %}}<|{{{{ m.role }}}}|>{turn}"
        f"{{% if m.tool_calls %}}{{% set calls = m.tool_calls | map(attribute='function') | list %}}"
        f"{calls}{{% endif %}}"
        f"<|stop|>{{% endfor %}}{{% if add_generation_prompt %}}<|assistant|>{tail}{{% endif %}}"
    )


def past_call(id, name, **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def samples_of(profile):
    """Sample turns, as the template prints them."""
    prober = Prober(profile.template, profile.format, profile.thinking_kwargs.kwargs(True, None, {}))
    prober.probe_basics()
    return TemplateSamples(prober.sample, indexed_ids=profile.format.ids == "indexed")


def learned_alone(profile):
    """What learning makes of the template with no built-in format to try."""
    prober = Prober(profile.template, find_format("hermes"), profile.thinking_kwargs.kwargs(True, None, {}))
    prober.probe_basics()
    samplers = (TemplateSamples(prober.sample, indexed_ids=indexed) for indexed in (False, True))
    return next(filter(None, (learn_format(sampler, profile.template.text) for sampler in samplers)), None)
