"""Reads the manual's `docker run` lines. A shell runs them, with a `docker` that only reports what it was given."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field

from .samples import ROOT

MANUAL = "".join(path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
_REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
_DOCKER = f'docker() {{ {shlex.join([sys.executable, "-c", _REPORT])} "$@"; }}'
_SETS_UP = ("export ", "mkdir ", "echo ")


@dataclass
class DockerRun:
    arguments: list  # those after the image's name
    variables: dict = field(default_factory=dict)
    mounts: list = field(default_factory=list)  # each as it stands after -v
    ports: list = field(default_factory=list)


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def docker_scripts():
    """For each `docker run`, a script of that line and the lines of its own block that set something up for it."""
    for block in blocks("sh"):
        set_up = []
        for line in block.replace("\\\n", "").splitlines():
            if line.startswith("docker run "):
                yield "\n".join([*set_up, line])
            elif line.startswith(_SETS_UP):
                set_up.append(line)


def read_script(script, folder, engine_url):
    """Runs the script in the folder, with this engine in place of the manual's."""
    script = script.replace("http://ENGINE_HOST:8000", engine_url)
    shell = ["sh", "-euc", f"{_DOCKER}\n{script}"]
    words, env = json.loads(subprocess.check_output(shell, cwd=folder, env={"PATH": os.environ["PATH"]}))
    image = words.index("thinkgate")
    run = DockerRun(words[image + 1 :])
    options = [word for word in words[1:image] if word != "--rm"]
    for option, value in zip(options[::2], options[1::2], strict=True):
        if option == "-e":
            run.variables[value] = env[value]
        elif option == "-v":
            run.mounts.append(value)
        elif option == "-p":
            run.ports.append(value)
        else:
            assert option == "--stop-timeout", f"no test knows what {option} does"
    return run
