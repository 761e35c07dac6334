"""The builtins `credential()`, `git_push()` and `login()`."""

from __future__ import annotations

import re

from ...base.hostnames import join_port, split_port
from ...traffic import Credential
from ..execs.rules import Draft
from ..hosts.rules import PushRule, pattern
from .builtins import Call, Mistake, as_boolean, as_choices, as_string, as_strings, one_of
from .hosts import action_of, require_glob

LOGINS = ("git", "gh", "ssh", "npm", "pip", "uv", "cargo")

_PUSH_EXAMPLE = 'git_push("forge.example/acme/*", branches=["agent/*"])'
# The broker writes these headers itself, or frames the request by them.
_FRAMING = ("host", "connection", "content-length", "transfer-encoding", "upgrade", "expect")


def credential(draft: Draft, call: Call) -> None:
    if "value" in call.named:
        raise Mistake("a rules file holds no secret: use the variable itself, file= or command=")
    if len(call.positional) > 2:
        raise Mistake('the rest goes by name, as in credential("KEY", ["a.example"], ask=True)')
    given = call.bind(("name", "hosts", "header", "file", "command", "ask"))
    if "name" not in given or "hosts" not in given:
        example = 'credential("DEPLOY_TOKEN", hosts=["api.example"])'
        raise Mistake(f"credential() needs a name and hosts, as in {example}")
    name = as_string(given["name"], "name")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise Mistake('name is that of a variable, such as "DEPLOY_TOKEN", with no $ and no value')
    for other in draft.credentials:
        if other.name == name:
            raise Mistake(f"{other.source} declares {name} already; list all its hosts there")
    if "file" in given and "command" in given:
        raise Mistake("a credential has one source: give file or command, not both")
    draft.credentials.append(
        Credential(
            name,
            tuple(dict.fromkeys(map(_entry, as_choices(given["hosts"], "hosts")))),
            header=_header(given.get("header", "Authorization")),
            file=_file(given["file"]) if "file" in given else None,
            command=_command(given["command"]) if "command" in given else None,
            ask=as_boolean(given.get("ask", False), "ask"),
            source=call.source,
        )
    )


def _host_and_port(text: str) -> tuple[str, int | None]:
    try:
        host, port = split_port(text)
        if "/" in host:
            raise Mistake(f"{text[:100]!r} is not a host: give a name, with no path or range")
        return pattern(host), port
    except ValueError as error:
        raise Mistake(str(error)) from None


def _entry(text: str) -> str:
    scheme = "http://" if text.startswith("http://") else ""
    return scheme + join_port(*_host_and_port(text.removeprefix(scheme)))


def _header(value: object) -> str:
    header = as_string(value, "header")
    if not re.fullmatch(r"[A-Za-z0-9_-]+", header):
        raise Mistake('header is only the name of one, such as "X-Api-Key"')
    if header.lower() in _FRAMING:
        raise Mistake(f"the header {header} cannot carry a credential")
    return header


def _file(value: object) -> str:
    path = as_string(value, "file")
    if not path.startswith(("/", "~/")) or path.endswith("/"):
        raise Mistake(f"file takes a file whose path starts with / or ~/, not {path!r}")
    return path


def _command(value: object) -> tuple[str, ...]:
    words = as_strings(value, "command")
    if not words or not words[0].strip():
        raise Mistake('command needs a program, as in command=["gh", "auth", "token"]')
    if not words[0].startswith(("/", "~/")):
        if "/" in words[0].split()[0]:
            raise Mistake(f"{words[0]!r} is a relative path; give a name or an absolute path")
        if len(words[0].split()) > 1:
            meant = [*words[0].split(), *words[1:]]
            raise Mistake(f"no shell runs command; did you mean {meant}?")
    return tuple(words)


def git_push(draft: Draft, call: Call) -> None:
    if len(call.positional) > 1:
        raise Mistake(f"several repositories go in one list, and the rest by name: {_PUSH_EXAMPLE}")
    given = call.bind(("repository", "branches", "action", "ask", "reason"))
    if "repository" not in given:
        raise Mistake(f"git_push() needs a repository, as in {_PUSH_EXAMPLE}")
    branches = None
    if "branches" in given:
        branches = tuple(map(_branch, as_choices(given["branches"], "branches")))
    action, reason = action_of(given, "allow"), as_string(given.get("reason", ""), "reason")
    for text in as_choices(given["repository"], "repository"):
        host, port, path = _repository(text)
        if not port and re.fullmatch(r"[\w-]+", host) and host != "localhost":
            advice = "if that is an owner, put the forge's name before it"
            draft.warnings.append(
                f"{call.source}: git_push() takes {host!r} for the host; {advice}"
            )
        draft.hosts.append(
            PushRule(
                patterns=(host,),
                ports=frozenset({port}) if port else None,
                repository=path,
                branches=branches,
                action=action,
                reason=reason,
                source=call.source,
            )
        )


def _repository(text: str) -> tuple[str, int | None, str]:
    # A URL may hold a password, so the message shows only what would be left of it.
    plain = re.sub(r"^(?:\w+://)?(?:[^/]*@)?", "", text)
    plain = re.sub(r"^([^/:\[]+):(?!\d+(?:/|$))/?", r"\1/", plain)
    if plain != text:
        meant = plain.rstrip("/").removesuffix(".git")
        raise Mistake(
            f"a repository is HOST/PATH, for HTTPS and SSH alike; did you mean {meant!r}?"
        )
    authority, _, path = text.partition("/")
    if not (path := path.strip("/").removesuffix(".git")):
        raise Mistake(f"{text!r} names no repository; write HOST/PATH, as in {_PUSH_EXAMPLE}")
    require_glob(path, "repository")
    return *_host_and_port(authority), path


def _branch(name: str) -> str:
    if name.startswith("refs/heads/"):
        meant = name.removeprefix("refs/heads/")
        raise Mistake(f"branches takes short names; did you mean {meant!r}?")
    if name.startswith("refs/"):
        raise Mistake(f"{name!r} is no branch; a push of a tag or another ref is never allowed")
    if name.endswith("/") and name.strip("/"):
        raise Mistake(f"no branch is called {name!r}; did you mean '{name}*'?")
    if not name or re.search(r"[\x00-\x20~^:?\[\\]|\.\.|//|^/", name):
        raise Mistake(f"no branch can be called {name!r}; the only wildcard is *")
    return name


def login(draft: Draft, call: Call) -> None:
    if len(call.positional) > 1:
        raise Mistake('several tools go in one list: login(["git", "npm"])')
    given = call.bind(("tool",))
    if "tool" not in given:
        raise Mistake(f'login() needs a tool, as in login("git"); they are {", ".join(LOGINS)}')
    for tool in as_choices(given["tool"], "tool"):
        draft.logins.setdefault(one_of(tool, "tool", LOGINS), call.source)


BUILTINS = {each.__name__: each for each in (credential, git_push, login)}
