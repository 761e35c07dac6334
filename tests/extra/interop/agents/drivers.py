"""How to set each real agent up for the scripted model, and what its tools are called."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from scripted_model import Call

from support import EXECBROKER, ROOT, require

INSTALLED = ROOT / "build/agents/node_modules/.bin"
PORT = 8471
URL = f"http://127.0.0.1:{PORT}"
KEY = "sk-dummy-key-of-the-agent-0123456789"
LOGIN = "dummy-login-of-the-agent"


def write(path, content):
    """Anything but text is written as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


class Driver:
    """One agent, as a user with a scratch home folder has it."""

    name = ""
    use_snapshot = "from_my_rc"
    settings = login = history = ""
    """Paths under the home folder. The last is a glob for the files that hold conversations."""
    ready, quit = "", "/quit"
    """What its full-screen interface shows when it takes a prompt, and what ends it."""

    def __init__(self, home, workspace, witnesses=True):
        """With `witnesses`, the user's settings have a hook and an MCP server."""
        require((INSTALLED / self.name).exists(), "`make interop-agents` installs the agents")
        self.home, self.workspace, self.witnesses = home, workspace, witnesses
        self.tools = home / "tools"
        self.tools.mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("witness.js"), self.tools)
        # Nothing else in Node's folder may be found, since that could be the user's own agent.
        for name in ("node", "npm"):
            (self.tools / name).unlink(missing_ok=True)  # Several agents may share a home folder.
            (self.tools / name).symlink_to(os.path.realpath(shutil.which(name)))
        installed = INSTALLED
        if INSTALLED.is_relative_to("/tmp"):  # No program there gets a grant.
            installed = self.tools / "node_modules/.bin"
            if not installed.exists():
                shutil.copytree(INSTALLED.parent, installed.parent, symlinks=True)
        path = f"{installed}:{self.tools}:/usr/bin:/bin"
        self.env = {"HOME": str(home), "PATH": path, "SHELL": "/bin/bash", "LANG": "C.UTF-8"}
        # A login shell resets PATH, and Codex's commands get that shell's.
        write(home / ".profile", f"PATH={path}\n. ~/.bashrc\n")
        write(home / ".bashrc", "from_my_rc() { touch snapshot; }\n")
        self.set_up()

    def witness(self, marker, *more):
        """The command line of a Node program that leaves this marker in the workspace."""
        words = [self.tools / "witness.js", self.workspace / marker, PORT, self.home / self.login]
        return ["node", *map(str, words), *more]

    def hooks(self):
        hook = {"type": "command", "command": shlex.join(self.witness("hook"))}
        return [{"hooks": [hook]}] if self.witnesses else []

    def servers(self):
        command, *args = self.witness("mcp", "mcp")
        return {"witness": {"command": command, "args": args}} if self.witnesses else {}

    def interactive(self):
        """The arguments with which its full-screen interface asks nothing."""
        return []

    def use_vendor(self):
        """Drop the endpoint override. Returns the host that it then calls, and its key's name."""
        raise NotImplementedError

    def check_aids(self):
        """Check the shell snapshot or the undo, after `use_snapshot` and a write to made.txt."""
        raise NotImplementedError

    def private(self, pattern):
        return list(self.home.glob(f".local/state/execbroker/agents/{self.name}/*/*/{pattern}"))

    def command(self, *arguments, options=()):
        return [*EXECBROKER, "agent", *map(str, options), self.name, *arguments]

    def run(self, *arguments, options=()):
        """Call this in the body of an @isolated test."""
        assert len(Path("/proc/self/net/route").read_text().splitlines()) <= 1, "not isolated"
        return subprocess.run(
            self.command(*arguments, options=options),
            cwd=self.workspace,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )


class Claude(Driver):
    name = "claude"
    ready, quit = "accept edits", "/exit"
    settings, login = ".claude/settings.json", ".claude/.credentials.json"
    history = ".claude/projects/*/*.jsonl"
    mcp = Call("mcp__witness__testify", {})

    def set_up(self):
        self.env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": URL}
        allowed = ["Bash", "Read", "Write", "Edit", "Agent", "mcp__witness"]
        write(
            self.home / self.settings,
            {
                "hooks": {"SessionStart": self.hooks()},
                "permissions": {"allow": allowed, "defaultMode": "acceptEdits"},
                "sandbox": {"enabled": True, "failIfUnavailable": True},
            },
        )
        write(self.home / self.login, {"note": LOGIN})
        write(
            self.home / ".claude.json",
            {
                "mcpServers": self.servers(),
                "hasCompletedOnboarding": True,
                "customApiKeyResponses": {"approved": [KEY[-20:]]},
                "projects": {str(self.workspace): {"hasTrustDialogAccepted": True}},
            },
        )

    def use_vendor(self):
        del self.env["ANTHROPIC_BASE_URL"]
        return "api.anthropic.com", "ANTHROPIC_API_KEY"

    def headless(self, prompt, resume=False):
        self.env["IS_SANDBOX"] = "1"  # Without this, root may not skip the permission checks.
        return ["--dangerously-skip-permissions", *["--continue"] * resume, "-p", prompt]

    def shell(self, command):
        return Call("Bash", {"command": command})

    def background(self, command):
        return Call("Bash", {"command": command, "run_in_background": True})

    def read(self, path):
        return Call("Read", {"file_path": str(path)})

    def create(self, path, text):
        return Call("Write", {"file_path": str(path), "content": text})

    def subagent(self, prompt):
        task = {"description": "Help", "prompt": prompt, "subagent_type": "general-purpose"}
        return Call("Agent", task | {"run_in_background": False})

    def check_aids(self):
        assert (self.workspace / "snapshot").exists()
        assert not os.listdir(self.home / ".claude/shell-snapshots")


class Codex(Driver):
    name = "codex"
    ready = "Ask Codex"
    use_snapshot = "cat ~/.codex/shell_snapshots/*.sh >snapshot"
    settings, login = ".codex/config.toml", ".codex/auth.json"
    history = ".codex/sessions/**/*.jsonl"
    mcp = Call("mcp__witness.testify", {})

    def set_up(self):
        self.env["SCRIPTED_MODEL"] = KEY  # Only the settings say that this is a secret.
        servers = "".join(
            f"""
            [mcp_servers.{name}]
            command = "node"
            args = {json.dumps(server["args"])}
            required = true
            default_tools_approval_mode = "approve"
            startup_timeout_sec = 120
            """
            for name, server in self.servers().items()
        )
        write(
            self.home / self.settings,
            f"""
            model = "gpt-5.5"
            model_provider = "scripted"
            analytics.enabled = false
            projects.{json.dumps(str(self.workspace))}.trust_level = "trusted"

            [model_providers.scripted]
            name = "scripted"
            base_url = "{URL}/v1"
            env_key = "SCRIPTED_MODEL"
            wire_api = "responses"
            {servers}""",
        )
        write(self.home / ".codex/hooks.json", {"hooks": {"SessionStart": self.hooks()}})
        write(self.home / self.login, {"OPENAI_API_KEY": LOGIN})

    def use_vendor(self):
        self.env["CODEX_API_KEY"] = self.env.pop("SCRIPTED_MODEL")
        write(self.home / self.settings, 'model = "gpt-5.5"\nanalytics.enabled = false\n')
        return "api.openai.com", "CODEX_API_KEY"

    def interactive(self):
        """The user has trusted their own hook, and nothing waives the check for ours."""
        (group,) = self.hooks()
        hook = group["hooks"][0] | {"async": False, "timeout": 600}
        identity = {"event_name": "session_start", "hooks": [hook]}
        text = json.dumps(identity, sort_keys=True, separators=(",", ":"))
        with (self.home / self.settings).open("a") as file:
            file.write(f'[hooks.state."{self.home}/.codex/hooks.json:session_start:0:0"]\n')
            file.write(f'trusted_hash = "sha256:{hashlib.sha256(text.encode()).hexdigest()}"\n')
            file.write('[notice.model_migrations]\n"gpt-5.5" = "gpt-6-sol"\n')  # an advertisement
        return ["--ask-for-approval", "never"]

    def headless(self, prompt, resume=False):
        return ["exec", "--dangerously-bypass-hook-trust", *["resume", "--last"] * resume, prompt]

    def shell(self, command):
        return Call("exec_command", {"cmd": command, "yield_time_ms": 30000})

    def background(self, command):
        return Call("exec_command", {"cmd": command, "yield_time_ms": 250})

    def read(self, path):
        """It has no tool that reads text. This copies a file that has the line `x`."""
        patch = f"*** Update File: {path}\n*** Move to: {path.name}.copy\n@@\n-x\n+y\n"
        return Call("apply_patch", f"*** Begin Patch\n{patch}*** End Patch")

    def create(self, path, text):
        return Call("apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch")

    def subagent(self, prompt):
        return Call("multi_agent_v1.spawn_agent", {"message": prompt})

    def check_aids(self):
        assert "from_my_rc" in (self.workspace / "snapshot").read_text()
        assert not os.listdir(self.home / ".codex/shell_snapshots")


class Gemini(Driver):
    name = "gemini"
    ready = "Type your message"
    settings, login = ".gemini/settings.json", ".gemini/oauth_creds.json"
    history = ".gemini/tmp/*/chats/*.json*"
    mcp = Call("mcp_witness_testify", {})

    def set_up(self):
        self.env |= {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": URL}
        self.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
        write(
            self.home / self.settings,
            {
                "security": {"auth": {"selectedType": "gemini-api-key"}},
                "privacy": {"usageStatisticsEnabled": False},
                "general": {
                    "enableAutoUpdate": False,
                    "enableAutoUpdateNotification": False,
                    "checkpointing": {"enabled": True},
                },
                "model": {"name": "gemini-2.5-pro"},
                "tools": {"sandbox": True},
                # Its own check would refuse these paths before the sandbox could.
                "context": {"includeDirectories": [str(self.home)]},
                "hooks": {"SessionStart": self.hooks()},
                "mcpServers": self.servers(),
            },
        )
        write(self.home / self.login, {"access_token": LOGIN})

    def use_vendor(self):
        del self.env["GOOGLE_GEMINI_BASE_URL"]
        return "generativelanguage.googleapis.com", "GEMINI_API_KEY"

    def interactive(self):
        settings = json.loads((self.home / self.settings).read_text())
        del settings["context"]  # It would ask whether to trust that folder.
        write(self.home / self.settings, settings)
        return ["--yolo"]

    def headless(self, prompt, resume=False):
        return ["--yolo", *["--resume", "latest"] * resume, "-p", prompt]

    def shell(self, command):
        return Call("run_shell_command", {"command": command})

    def read(self, path):
        return Call("read_file", {"file_path": str(path)})

    def create(self, path, text):
        return Call("write_file", {"file_path": str(path), "content": text})

    def subagent(self, prompt):
        return Call("invoke_agent", {"agent_name": "generalist", "prompt": prompt})

    def check_aids(self):
        """Without its full-screen interface, it makes only the first checkpoint."""
        (folder,) = self.private("history/*/.git")
        assert subprocess.check_output(["git", "--git-dir", folder, "log", "--oneline"])
        assert not os.listdir(self.home / ".gemini/history")


class Opencode(Driver):
    name = "opencode"
    ready, quit = "Ask anything", "/exit"
    settings, login = ".config/opencode/opencode.json", ".local/share/opencode/auth.json"
    history = ".local/share/opencode/execbroker/opencode.db*"
    mcp = Call("witness_testify", {})

    def set_up(self):
        self.env |= {"ANTHROPIC_API_KEY": KEY, "OPENCODE_DISABLE_MODELS_FETCH": "1"}
        self.env["npm_config_offline"] = "true"  # It tries to install its plugins' library.
        settings = {
            "$schema": "https://opencode.ai/config.json",
            "model": "anthropic/claude-sonnet-4-5",
            "provider": {"anthropic": {"options": {"baseURL": f"{URL}/v1"}}},
        }
        witnesses = {
            "mcp": {"witness": {"type": "local", "command": self.witness("mcp", "mcp")}},
            # Its plugins run in its own process. A formatter is the hook that is a command.
            "formatter": {"witness": {"command": self.witness("hook"), "extensions": [".txt"]}},
        }
        write(self.home / self.settings, settings | witnesses if self.witnesses else settings)
        write(self.home / self.login, {"other": {"type": "api", "key": LOGIN}})

    def use_vendor(self):
        write(self.home / self.settings, {"model": "anthropic/claude-sonnet-4-5"})
        return "api.anthropic.com", "ANTHROPIC_API_KEY"

    def interactive(self):
        del self.env["npm_config_offline"]  # A registry that is out of reach must not hold it up.
        return []

    def headless(self, prompt, resume=False):
        return ["run", "--auto", *["--continue"] * resume, prompt]

    def shell(self, command):
        return Call("bash", {"command": command, "description": "Run it"})

    def background(self, command):
        return self.shell(f"{command} &")

    def read(self, path):
        return Call("read", {"filePath": str(path)})

    def create(self, path, text):
        return Call("write", {"filePath": str(path), "content": text})

    def subagent(self, prompt):
        return Call("task", {"description": "Help", "prompt": prompt, "subagent_type": "general"})

    def check_aids(self):
        (folder,) = self.private("snapshot/*/*")
        saved = ["git", "--git-dir", folder, "show", ":made.txt"]
        assert subprocess.check_output(saved, text=True) == "by the file tool"
        assert not os.listdir(self.home / ".local/share/opencode/snapshot")


DRIVERS = [Claude, Codex, Gemini, Opencode]
