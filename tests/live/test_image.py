"""The image that IMAGE names, in front of the real llama-server with granite-4.0-350m. .ci/try-image builds it.

buildah runs a command in an image, but knows no entry point, port or named volume. `Container` supplies those as
Docker would. The network is the host's.
"""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import openai
import psutil
import pytest

from tests.support.client import ask, followed_by
from tests.support.containers import DockerRun, docker_scripts, read_script
from tests.support.samples import ROOT, tool
from tests.support.servers import call, free_port, llama_server, running, sdk

pytestmark = [pytest.mark.image, pytest.mark.timeout(300)]

KEY = "the-images-key"
USER = 10001
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
ASKING = {"tools": [tool("get_weather", city="string")], "temperature": 0}


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True)


class Container:
    def __init__(self, name, folders):
        self.name = name
        self.folders = folders
        self.image = json.loads(buildah("inspect", "--type", "image", os.environ["IMAGE"]))["Docker"]["config"]

    def command(self, words, variables=None, mounts=()):
        options = [f"--env={name}={value}" for name, value in (variables or {}).items()]
        options += [f"--volume={self._on_this_machine(mount)}" for mount in mounts]
        return ["buildah", "run", *options, self.name, "--", *words]

    def output(self, *words, variables=None):
        return subprocess.check_output(self.command(words, variables), text=True)

    def entry_point(self, run):
        return self.command(self.image["Entrypoint"] + (run.arguments or self.image["Cmd"]), run.variables, run.mounts)

    @contextmanager
    def serving(self, run, **streams):
        """The gateway's URL. Afterwards it gets SIGTERM, as from `docker stop`, and must end."""
        port = {"THINKGATE_PORT": str(free_port())}
        url = f"http://127.0.0.1:{port['THINKGATE_PORT']}"
        command = self.entry_point(DockerRun(run.arguments, run.variables | port, run.mounts))
        with running(subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams), url, wait=120) as child:
            processes = psutil.Process(child.pid).children(recursive=True)
            try:
                yield url
                _, *health_check = self.image["Healthcheck"]["Test"]
                self.output(*health_check, variables=port)
                server = next(process for process in processes if process.name() == "thinkgate")
                assert server.uids().real == USER
                server.send_signal(signal.SIGTERM)
                assert child.wait(60) == 0
            finally:
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()

    def _on_this_machine(self, mount):
        """A named volume begins as a folder with the owner that the image gave its place."""
        source, target, *_ = mount.split(":")
        if source.startswith("/"):
            return mount
        folder = self.folders.mktemp("volume")
        os.chown(folder, int(self.output("stat", "--format=%u", target)), -1)
        return f"{folder}:{target}"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    name = buildah("from", "--pull-never", os.environ["IMAGE"]).strip()
    buildah("config", "--volume", "/data-", name)  # buildah may lay the image's own volume over one that a test mounts
    yield Container(name, tmp_path_factory)
    buildah("rm", name)


@pytest.fixture(scope="module")
def upstream():
    port = free_port()
    with llama_server(port, "--threads", "1", gguf=os.environ["LIVE_TOOLS_GGUF"]):
        yield f"http://127.0.0.1:{port}"


def keyed(upstream, *flags, mounts):
    return DockerRun(["serve", "--upstream", upstream, *flags], {"THINKGATE_API_KEY": KEY}, mounts)


async def assert_runs_a_tool_loop(url, key, way):
    async with sdk(url, key) as client:
        assert (await call(client, "GET", "/v1/models")).status_code == 401
        (model,) = (await client.models.list()).data
        first = await ask(client, way, QUESTION, model.id, **ASKING)
        assert first.calls == [("get_weather", {"city": "Oslo"})] and first.finish == "tool_calls"
        second = await ask(client, way, QUESTION + followed_by(first, "Sunny, 23 degrees"), model.id, **ASKING)
        assert "23" in second.content and second.finish == "stop"


@pytest.mark.parametrize("script", [*docker_scripts()])
async def test_each_docker_run_of_the_manual(container, upstream, tmp_path, script):
    run = read_script(script, tmp_path, upstream)
    if run.arguments[:1] == ["check"]:
        assert "live call     get_weather" in subprocess.check_output(container.entry_point(run), text=True)
        return
    with container.serving(run) as url:
        for way in ("chat-stream", "responses-stream"):
            await assert_runs_a_tool_loop(url, run.variables["THINKGATE_API_KEY"], way)


async def test_workers_need_no_temporary_folder(container, upstream, tmp_path):
    read_only = [f"{tmp_path}:{place}:ro" for place in ("/tmp", "/var/tmp", "/dev/shm", "/home/thinkgate")]
    probe = container.command(["python", "-c", "import tempfile; tempfile.mkdtemp()"], mounts=read_only)
    assert "No usable temporary directory" in subprocess.run(probe, capture_output=True, text=True).stderr
    with container.serving(keyed(upstream, "--workers", "2", mounts=["data:/data", *read_only])) as url:
        await assert_runs_a_tool_loop(url, KEY, "responses-stream")
        async with sdk(url) as client:
            metrics = await call(client, "GET", "/metrics", headers={"x-api-key": KEY})
        assert "thinkgate_requests_total" in metrics.text


async def test_a_data_folder_of_roots_is_named_in_the_log_and_chat_still_works(container, upstream, tmp_path):
    (tmp_path / "data").mkdir(mode=0o755)
    run = keyed(upstream, mounts=[f"{tmp_path / 'data'}:/data"])
    with (tmp_path / "log").open("w") as log, container.serving(run, stderr=log) as url:
        await assert_runs_a_tool_loop(url, KEY, "chat-stream")
        async with sdk(url, KEY) as client:
            with pytest.raises(openai.InternalServerError, match="503"):
                await client.responses.create(model="default", input="Hi")
    assert "/data/thinkgate: Permission denied" in (tmp_path / "log").read_text()


def test_what_it_stores_goes_to_a_volume(container):
    assert [*container.image["Volumes"]] == ["/data"]
    assert container.output("sh", "-c", "echo $XDG_DATA_HOME $HF_HOME").split() == ["/data", "/data/huggingface"]


def test_with_no_key_it_does_not_start(container, upstream):
    run = DockerRun(["--upstream", upstream], {"THINKGATE_PORT": str(free_port())})
    done = subprocess.run(container.entry_point(run), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "needs an API key" in done.stderr


def test_it_has_every_file_of_both_packages_and_the_redis_client(container):
    code = "import importlib.metadata, redis; print(*importlib.metadata.files('thinkgate'), sep='\\n')"
    installed = set(container.output("python", "-c", code).splitlines())
    tracked = subprocess.check_output(["git", "ls-files", "app", "parsers"], cwd=ROOT, text=True).splitlines()
    wanted = {path.partition("/")[2] for path in tracked}
    assert {".jinja", ".lua", ".html", ".js", ".css", ".yaml"} <= {path[path.rfind(".") :] for path in wanted}
    assert wanted - installed == set()
