import pytest

from tests.support.prompts import profile_of, prompt_of, template

SWITCHES = [
    "enable_thinking is not false",
    "thinking | default(true)",
    "use_reasoning | default(true)",
    "not disable_reasoning",
    "thinking_mode != 'disabled'",
    "thinking_budget != 0",
    "reasoning_effort | default('high') not in ['no_think'] and reasoning_effort != 'low' or reasoning_effort == 'low'",
    "'/no_think' not in messages[0].content",
]
OFF = [{"reasoning_effort": "none"}, {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}]


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("off", OFF)
def test_one_switch_reaches_whichever_kwarg_the_template_reads(switch, off):
    profile = profile_of(template(tail=f"{{{{ '<think>' if {switch} else '</think>' }}}}"))
    assert prompt_of(profile, **off).endswith("</think>")
    assert prompt_of(profile, reasoning_effort="high").endswith("<think>")
    assert prompt_of(profile, chat_template_kwargs={"enable_thinking": None}).endswith("<think>")


def test_asking_for_thought_turns_on_a_template_that_is_off_by_default():
    profile = profile_of(template(tail="{{ '<think>' if reasoning_effort in ['low', 'high'] else 'none' }}"))
    assert prompt_of(profile).endswith("none") and prompt_of(profile, enable_thinking=True).endswith("<think>")


@pytest.mark.parametrize(
    ("asked", "given"), [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(asked, given):
    guard = "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}"
    guard += "{{ raise_exception('no') }}{% endif %}"
    assert prompt_of(profile_of(template(tail=guard + "={{ reasoning_effort }}")), reasoning_effort=asked).endswith(
        f"={given}"
    )


@pytest.mark.parametrize(
    ("scale", "printed"),
    [
        ("'Most.' if reasoning_effort == 'max' else 'Usual.'", "Usual. Usual. Most."),
        ("{'high': 'More.', 'max': 'Most.'}.get(reasoning_effort, 'Little.')", "Little. More. Most."),
        ("'Little.' if reasoning_effort == 'low' else 'Usual.'", "Little. Usual. Usual."),
        ("{'high': 'More.', 'max': 'Most.'}.get(reasoning_effort, '</think>')", "More. More. Most."),
    ],
)
def test_an_effort_that_a_template_takes_and_does_not_spell_out(scale, printed):
    profile = profile_of(template(tail=f" {{{{ {scale} }}}}"))
    endings = [prompt_of(profile, reasoning_effort=effort).split()[-1] for effort in ("low", "high", "max")]
    assert endings == printed.split()


def test_a_template_that_prints_any_effort_gets_only_the_usual_three():
    assert prompt_of(profile_of(template(tail="={{ reasoning_effort }}")), reasoning_effort="max").endswith("=high")


def test_the_request_overrides_the_configured_kwargs_and_its_own_kwarg_has_the_last_word():
    profile = profile_of(template(tail="={{ 'on' if thinking else 'off' }}"), template_kwargs={"thinking": True})
    assert prompt_of(profile).endswith("=on") and prompt_of(profile, reasoning_effort="none").endswith("=off")
    assert prompt_of(profile, reasoning_effort="none", chat_template_kwargs={"thinking": True}).endswith("=on")
