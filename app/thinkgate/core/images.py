"""An image that has been checked, and the mark that holds its place in a text."""

import re
import secrets

from msgspec import Struct

# Letters and digits pass through any template unchanged, and a client cannot guess these.
IMAGE_MARK = f"zqimage{secrets.token_hex(8)}z"
NUMBERED_MARK = re.compile(f"{IMAGE_MARK}([0-9]+)z")


class Image(Struct, frozen=True):
    """An image whose type was read from its bytes, and which the gateway has encoded itself."""

    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def numbered_mark(number: int) -> str:
    """Stands for one of a request's images, whose order may change while the conversation is adapted."""
    return f"{IMAGE_MARK}{number}z"
