"""Reads the text of a file as editors and shells save it. Windows PowerShell's `>` writes UTF-16, for one."""

import json

from .errors import SetupError


def decode_saved(data: bytes, name: str) -> str:
    """The text without its byte order mark. `name` is the file's, for an error."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise SetupError(f"{name}, line {line}: this is not UTF-8; save it as UTF-8") from None
