"""A stand-in for Hugging Face, on loopback. It answers as the hub does, errors included."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from thinkgate.sources.files import _from_hub, load_source

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
TOKEN, OTHER_TOKEN = "hf_with_access", "hf_without_access"
ADDED = [{"content": "<|vision_start|>", "special": True}, {"content": "<|fim|>", "special": False}]
MODEL = {
    "chat_template.jinja": "own",
    "tokenizer_config.json": {"bos_token": "<s>"},
    "tokenizer.json": {"added_tokens": ADDED, "model": {"vocab": {"a": 0}}},
    "model.safetensors": b"\xff weights",
}


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


class MockHub(ThreadingHTTPServer):
    """Repositories in memory. A .gguf file is followed by weights that never arrive, so no one can read it whole."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.gated, self.downloads = {}, set(), []
        self.outage = None  # "silent", "closing" or a status
        self.listed_commit = None  # what a stale mirror's listing says, and has no files of
        self.broken_files = set()
        self.stopping = threading.Event()

    def publish(self, name, files, revision="main"):
        files = {path: as_bytes(content) for path, content in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions.setdefault(name, {}).update({revision: (commit, files), commit: (commit, files)})


class HubHandler(BaseHTTPRequestHandler):
    """One request to the mock hub."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.outage == "silent":
            hub.stopping.wait()
        if hub.outage:
            return self.reply(hub.outage) if isinstance(hub.outage, int) else None
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.reply(404)
        name, kind, revision = match[1], match[2], unquote(match[3] or "main")
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in ("", TOKEN, OTHER_TOKEN):
            return self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if name not in hub.revisions:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"}) if token else self.reply(401)
        if revision not in hub.revisions[name]:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[name][revision]
        if kind == "tree":
            return self.reply(200, body=[{"type": "file", "path": f, "size": len(files[f]), "oid": "0"} for f in files])
        if kind != "resolve":
            return self.reply(
                200,
                body={"id": name, "sha": hub.listed_commit or commit, "siblings": [{"rfilename": f} for f in files]},
            )
        if name in hub.gated and token != TOKEN:
            return self.reply(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        return self.send_file(unquote(match[4]), commit, files)

    do_HEAD = do_GET

    def send_file(self, name, commit, files):
        if name in self.server.broken_files:
            return self.reply(403)
        body, is_gguf = files[name], name.endswith(".gguf")
        if is_gguf and "?" not in self.path:  # the hub keeps large files elsewhere
            return self.reply(302, {"Location": f"{self.path}?signed"})
        if self.command == "GET":
            self.server.downloads.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        self.reply(200, headers | ({"Content-Length": str(len(body) + 2**30)} if is_gguf else {}), body)
        if is_gguf:
            self.server.stopping.wait()
        return None

    def reply(self, status, headers=None, body=b""):
        body = as_bytes(body)
        with suppress(ConnectionError):
            self.send_response(status)
            for key, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.stopping.set()
            hub.shutdown()


def fetched(reference):
    """What a gateway that has just started would load."""
    _from_hub.cache_clear()
    return load_source(reference)
