"""A program that runs the `transformers` command with a key in front of its server, which has no option for one.

The key is checked where uvicorn loads the app, so it depends on nothing inside transformers.
"""

import os
import runpy
import secrets

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

KEY_VARIABLE = "THINKGATE_LOCAL_ENGINE_KEY"


def _behind_key(app: ASGIApp, key: str) -> ASGIApp:
    expected = f"Bearer {key}".encode()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        sent = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(sent, expected):
            await app(scope, receive, send)
        else:
            await JSONResponse({"detail": "This engine serves only its gateway."}, 401)(scope, receive, send)

    return guarded


def main() -> None:
    key = os.environ.pop(KEY_VARIABLE)
    load = uvicorn.Config.load

    def load_behind_key(self: uvicorn.Config) -> None:
        load(self)
        self.loaded_app = _behind_key(self.loaded_app, key)

    uvicorn.Config.load = load_behind_key  # type: ignore[method-assign]
    runpy.run_module("transformers.cli.transformers", run_name="__main__")


if __name__ == "__main__":
    main()
