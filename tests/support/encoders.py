"""The files of models that ship an encoder. The scripts have the publishers' shapes, and our own sentences."""

CONTROLS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
[TOOL_CONTENT] [ARGS] [CALL_ID]""".split()  # noqa: SIM905

_NEVER_RUN = "import os\nos._exit(1)\n"
_V4 = (
    _NEVER_RUN + 'tool_calls_block_name: str = "tool_calls"\nTOOLS_TEMPLATE = "Use {dsml_token}:\\n{tool_schemas}\\n"\n'
)
_V41 = '''
tool_calls_block_name, x = 1, 2
tool_calls_block_name = " calls"
tool_call_tag_name = " invoke"
tool_parameter_tag_name = " parameter"
TOOLS_TEMPLATE = """Use{tc_block_name} {{so}}:
{tool_schemas}
"""
REASONING_EFFORT_TEMPLATE = "Effort {budget}. "
REASONING_EFFORT_MAPPINGS = {"low": 25, "high": 75, "max": 100}
DEFAULT_REASONING_EFFORT = "high"
'''
_K3 = """
_VALID_THINKING_EFFORTS = {"low", "high", "max"}
def declare(tools, effort):
    return "# Tools\\n" f"{dump(tools)}" ".", f"## More: {tools}.", f"`thinking_effort` is {effort}.\\n"
"""


def _scripted(model_type, name, script):
    return {"config.json": {"model_type": model_type}, "tokenizer_config.json": {}, name: script}


def tekken(version, *more, **fields):
    controls = [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate([*CONTROLS, *more])]
    return {"tekken.json": {"config": {"version": version}, "vocab": [], "special_tokens": controls} | fields}


_THINKS = ("[THINK]", "[/THINK]")
_SETTINGS = {"reasoning_effort": {"default": "none", "values": ["none", "high"]}}
FAMILIES = {
    "v3.2": _scripted(
        "deepseek_v32",
        "encoding/encoding_dsv32.py",
        _NEVER_RUN + "TOOLS_SYSTEM_TEMPLATE = 'Use:\\n' '{tool_schemas}\\n'",
    ),
    "v4 preview": _scripted("deepseek_v4", "encoding/encoding_dsv4.py", _V4 + "REASONING_EFFORT_MAX = 'Most. '"),
    "v4": _scripted(
        "deepseek_v4",
        "encoding/encoding_dsv4.py",
        _V4 + "REASONING_EFFORT_PROMPTS: dict = {'low': '', 'high': 'More. ', 'max': 'Most. '}",
    ),
    "v4.1": _scripted("deepseek_v41", "encoding/any.py", _V41) | {"encoding/test_any.py": "TOOLS_TEMPLATE = ''"},
    "k3": _scripted("kimi_k3", "encoding_k3.py", _K3),
    "mistral 7": tekken("v7", special_tokens=None),
    "mistral 11": tekken("v11"),
    "mistral 13": tekken("v13", *_THINKS),
    "mistral 15": tekken("v15", *_THINKS, "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]", model_settings_builder=_SETTINGS),
}
