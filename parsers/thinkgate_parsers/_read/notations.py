"""The notations that models know from other models' output, and fall into."""

from .._format.description import NAME, PYTHON, Arguments, Call, Format, Notation, Section, Tags, TypeLabel

_PARENTHESES = {"open": "(", "close": ")", "assign": "=", "bare_keys": True}
_PYTHON_ARGUMENTS = PYTHON.model_copy(update=_PARENTHESES)

FUNCTION = Call(open=("<function=",), head=(NAME, ">"), close=("</function>",))
FUNCTION_TAGS = Tags(open="<parameter=", key_end=">", close="</parameter>", padding="\n", unclosed="line")

INVOKE = Call(open=('<invoke name="',), head=(NAME, '">'), close=("</invoke>",))
_INVOKE_TAGS = Tags(
    open='<parameter name="',
    key_end='" string="',
    type=TypeLabel(string="true", other="false", end='">'),
    close="</parameter>",
)
_INVOKE_SECTION = Section(
    open=("<function_calls>", "<tool_calls>"), close=("</function_calls>", "</tool_calls>"), optional=True
)


def keyword_arguments(own: Notation) -> Notation:
    """Arguments in parentheses, as in `f(a=1)`. A model whose quotes are special tokens keeps those."""
    if own.escapes == "none":
        return own.model_copy(update=_PARENTHESES)
    return _PYTHON_ARGUMENTS


def invoke_tags(format: Format) -> Tags:
    """The tags inside `<invoke>`. A model that pads its own values pads these too."""
    own = format.arguments.tagged
    if own and own.padding:
        return _INVOKE_TAGS.model_copy(update={"padding": own.padding})
    return _INVOKE_TAGS


def invoke_format(format: Format) -> Format:
    """The format, with its calls written as plain `<invoke>` tags."""
    calls = {
        "section": _INVOKE_SECTION,
        "call": INVOKE,
        "envelope": None,
        "arguments": Arguments(tagged=invoke_tags(format)),
    }
    return format.model_copy(update=calls)


INVOKE_OPENERS = _INVOKE_SECTION.open + INVOKE.open
