"""The user of docs/guides/night.md, who has a project on a forge and types what the guide says."""

import re
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from drivers import Claude, Codex, Opencode, write

from extra.workday import forge, tokens, web
from support import EXECBROKER, ROOT, require, script
from support.network import certificate, tcp_server

GUIDE = (ROOT / "docs/guides/night.md").read_text()
APP = ROOT / "build/app"
TASKS = {"cart": Claude, "search": Codex, "footer": Opencode}
"""The agent in each worktree."""
UNNAMED = "fonts.example"
"""A host that no rule names."""


def example(language):
    (found,) = re.findall(rf"```{language}\n(.*?)```", GUIDE, re.S)
    return found


def commands(words):
    """The guide's commands that have these words."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.S)).splitlines()
    found = [line for line in lines if words in line]
    assert found, f"the guide has no command with {words!r}"
    return found


class User:
    def __init__(self, scratch, home):
        require((APP / "installed").exists(), "`make interop-agents` installs Vite")
        self.scratch, self.home, self.app = scratch, home, home / "code/app"
        self.agents = {
            name: driver(home, self.app.with_name(name), witnesses=False)
            for name, driver in TASKS.items()
        }
        self.tls = certificate(home / "tools", "forge.example")
        # Without IS_SANDBOX, Claude Code does not let root skip its prompts.
        self.env = {"SSL_CERT_FILE": str(self.tls.path), "IS_SANDBOX": "1"}
        for agent in self.agents.values():
            self.env |= agent.env
        del self.env["OPENCODE_DISABLE_MODELS_FETCH"]  # It would hide a question at the start.
        self.env["GIT_CONFIG_NOSYSTEM"] = "1"  # The machine's may name a credential helper.
        script(home / "tools/execbroker", f'exec {shlex.join(EXECBROKER)} "$@"')
        self.remote = scratch / "forge/acme/app.git"
        self._make_project()

    def _make_project(self):
        write(self.home / ".git-credentials", f"https://me:{tokens.FORGE}@forge.example\n")
        write(self.home / ".npmrc", "registry=https://node.example/\nupdate-notifier=false\n")
        write(self.app / "index.html", "<h1>The shop</h1>\n")
        write(self.app / ".gitignore", "node_modules\n*.log\n")
        shutil.copy(APP / "package.json", self.app)
        self.run(
            f"""
            git config --global user.name Me
            git config --global user.email me@mail.example
            git config --global credential.helper store
            git init -b main && git add . && git commit -m 'Open the shop'
            git clone --bare . {self.remote}
            git remote add origin https://forge.example/acme/app.git
            """
        )

    def prepare(self):
        """Do what the guide says for the evening, short of starting the agents."""
        self.run("execbroker init")
        write(self.home / ".config/execbroker/rules/night.rules", example("python"))
        settings = self.home / ".config/execbroker/config.toml"
        # This stands in for DNS.
        names = f'[network.resolve]\n"forge.example" = "127.0.0.1"\n"{UNNAMED}" = "127.0.0.1"\n'
        write(settings, f"{settings.read_text()}\n{names}")
        self.run("\n".join(commands("git worktree add")))
        for agent in self.agents.values():
            shutil.copytree(APP / "node_modules", agent.workspace / "node_modules", symlinks=True)

    def forge(self):
        """It answers nothing without the user's token."""
        attend = web.handler(lambda request: forge.answer(request, self.scratch / "forge"))
        return tcp_server(attend, 443, tls=self.tls)

    def _start(self, line, cwd=None, **streams):
        assert len(Path("/proc/self/net/route").read_text().splitlines()) <= 1, "not isolated"
        return subprocess.Popen(
            ["bash", "-ec", line],
            cwd=cwd or self.app,
            env=self.env,
            stdin=subprocess.DEVNULL,
            text=True,
            **streams,
        )

    def run(self, line, cwd=None):
        """Returns the output of a line that must succeed."""
        with self._start(line, cwd, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
        print(f"$ {line}\n{output}")
        assert process.returncode == 0, line
        return output

    def follow(self, words, **values):
        """Run the guide's one command with these words, with values in place of such as `ID`."""
        (line,) = commands(words)
        for name, value in values.items():
            line = line.replace(name, value)
        return self.run(line)

    @contextmanager
    def working(self, name):
        """The process of the guide's command that starts this worktree's agent."""
        (line,) = commands(f"cd ../{name} ")
        with (self.scratch / f"{name}.txt").open("w+") as output:
            process = self._start(line, stdout=output, stderr=output)
            try:
                yield process
            finally:
                process.kill()
                process.wait()
                output.seek(0)
                print(f"$ {line}\n{output.read()}")


def prompt(name):
    (line,) = commands(f"cd ../{name} ")
    return shlex.split(line)[-1]
