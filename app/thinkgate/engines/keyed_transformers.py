"""A program that runs the `transformers` command with a key in front of its server, which has no option for one.

It wraps uvicorn's public `Config.load`, so every app that uvicorn serves in this process is behind the key. The process
is the engine's own, and the gateway's uvicorn is not touched.

transformers has no hook for this, since `Serve.run` builds its app and serves it in one step. To build the app here
would tie `--local` to one release of transformers. To serve it on a private Unix socket would need a proxy, and would
not work on Windows.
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
        headers = dict(scope.get("headers", ()))
        has_key = secrets.compare_digest(headers.get(b"authorization", b""), expected)
        if has_key or scope["type"] == "lifespan":
            await app(scope, receive, send)
        else:
            refusal = JSONResponse({"detail": "This engine serves only its gateway."}, 401)
            await refusal(scope, receive, send)

    return guarded


def main() -> None:
    key = os.environ.pop(KEY_VARIABLE)  # so that its own children do not get it
    load = uvicorn.Config.load

    def load_behind_key(self: uvicorn.Config) -> None:
        load(self)
        self.loaded_app = _behind_key(self.loaded_app, key)

    uvicorn.Config.load = load_behind_key  # type: ignore[method-assign]
    runpy.run_module("transformers.cli.transformers", run_name="__main__")


if __name__ == "__main__":
    main()
