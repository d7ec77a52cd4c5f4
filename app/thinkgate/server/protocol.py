"""uvicorn's HTTP protocol, mended for clients that offer HTTP/2 over plain TCP, as Java's does by default."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_OFFER = re.compile(rb"\r\nupgrade:[ \t]*h2c[ \t]*(?=\r\n)", re.IGNORECASE)


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's protocol, which first removes an offer of HTTP/2 from a request."""

    def data_received(self, data: bytes) -> None:
        # The parser takes the offer as accepted and drops the body. A server may ignore it, so it is removed.
        if data.startswith(b"POST /") and (offer := _OFFER.search(data, 0, data.find(b"\r\n\r\n") + 2)):
            data = data[: offer.start()] + data[offer.end() :]
        super().data_received(data)
