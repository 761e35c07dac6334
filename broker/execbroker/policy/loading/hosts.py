"""The builtins `host()`, `registry()` and `default_host()`."""

from __future__ import annotations

import re
from collections.abc import Callable

from ... import starter
from ...base.hostnames import port_number, split_port
from ..execs.rules import Draft
from ..hosts.judge import HostVerdict
from ..hosts.rules import WEB_PORTS, HostAction, HostRule, RegistryRule, pattern, require_narrow
from .builtins import Call, Mistake, as_boolean, as_choices, as_program, as_string, one_of

_HOST = ("name", "port", "action", "reason", "ask", "program", "methods", "paths")
_METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "TRACE", "CONNECT"),
    *("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH"),
    "PURGE",
)
# npm, pnpm and Yarn send these lists of packages to be checked, and nothing is stored. Each is
# named whole, since a registry could take a looser pattern for the name of a package to publish.
_AUDITS = [f"*/-/npm/v1/security/{each}" for each in ("advisories/bulk", "audits", "audits/quick")]


def host(draft: Draft, call: Call, kind: type[HostRule] = HostRule) -> None:
    if len(call.positional) > 1:
        raise Mistake(
            'several hosts go in one list, and the rest by name: host(["a", "b"], port=22)'
        )
    given = call.bind(_HOST)
    if "name" not in given:
        raise Mistake('host() needs a name, as in host("index.example")')
    action = action_of(given, "allow")
    names = [] if given["name"] == [] else as_choices(given["name"], "name")
    programs = as_choices(given["program"], "program") if "program" in given else []
    ports = None if action == "deny" else WEB_PORTS
    try:
        if "port" in given:
            ports = _ports(given["port"])
        patterns = tuple(map(_pattern, names))
        for each in patterns if action != "deny" else ():
            require_narrow(each, has_port="port" in given)
    except ValueError as error:
        raise Mistake(str(error)) from None
    rule = kind(
        patterns=patterns,
        ports=ports,
        action=action,
        programs=frozenset(map(as_program, programs)),
        reason=as_string(given.get("reason", ""), "reason"),
        source=call.source,
        methods=_methods(given["methods"]) if "methods" in given else None,
        paths=_paths(given["paths"]) if "paths" in given else None,
    )
    if patterns:
        draft.hosts.append(rule)


def registry(draft: Draft, call: Call) -> None:
    """A package registry. Users' files only name the host, so what it may do is decided here."""
    given = call.bind(("name", "port", "ask"))
    if "name" not in given:
        raise Mistake('registry() needs a name, as in registry("index.example")')
    for limits in ({"methods": ["GET", "HEAD"]}, {"methods": ["POST"], "paths": _AUDITS}):
        host(draft, Call("host", [], {**given, **limits}, call.source), RegistryRule)


def default_host(draft: Draft, call: Call) -> None:
    if draft.default_host is not None:
        other = str(draft.default_host.rule)
        is_starters = any(each.startswith(f"{starter.LABEL}:") for each in (other, call.source))
        hint = '; to use your own, write starter(without=["default_host"])' * is_starters
        raise Mistake(f"there can be one default_host(), and {other} has it{hint}")
    given = call.bind(("action", "ask", "reason"))
    action = action_of(given, "allow" if given.get("ask") is True else "deny")
    if action == "allow":
        raise Mistake("the default cannot allow every host; name each in host(), or use ask=True")
    reason = as_string(given.get("reason", ""), "reason")
    draft.default_host = HostVerdict(
        action=action, rule=call.source, reason=reason, decided_by="default"
    )


def _pattern(text: str) -> str:
    name, port = split_port(text)
    if port is not None:
        raise Mistake(f'{text!r} holds a port; did you mean host("{name}", port={port})?')
    return pattern(name)


def _ports(value: object) -> frozenset[int]:
    if value == []:
        raise Mistake("port is an empty list, which nothing can match")
    return frozenset(map(port_number, value if isinstance(value, list) else [value]))


def _methods(value: object) -> frozenset[str]:
    words = as_choices(value, "methods")
    for word in words:
        if len(several := re.findall(r"[A-Za-z]+", word)) > 1:
            raise Mistake(f"each method is an item of its own; did you mean {several}?")
        if word == "*":
            raise Mistake("methods takes no pattern; leave it out to match every method")
    known = [each.lower() for each in _METHODS]
    try:
        return frozenset(one_of(word.lower(), "method", known).upper() for word in words)
    except Mistake as mistake:
        # Methods are written in capitals, and the search for a close one needs lower case.
        names = rf"\b(?:{'|'.join(known)})\b|'[^']*'"
        raise Mistake(re.sub(names, lambda found: found[0].upper(), str(mistake))) from None


def _paths(value: object) -> tuple[str, ...]:
    paths = as_choices(value, "paths")
    for path in paths:
        if "://" in path:
            raise Mistake('paths takes no URL, but only what follows the host, such as "/v1/*"')
        if not path.startswith(("/", "*")):
            raise Mistake(f"a path starts with a slash; did you mean {'/' + path!r}?")
        require_glob(path, "path")
    return tuple(paths)


def require_glob(text: str, what: str) -> None:
    if "?" in text or "#" in text:
        raise Mistake(f"the {what} {text!r} is matched without a query, and its only wildcard is *")
    if odd := re.search(r"[\[\]{}\\^|]|\$$", text):
        raise Mistake(f"the {what} {text!r} holds {odd[0]!r}, but its only wildcard is *")
    if "**" in text:
        depth = "also matches slashes" if what == "path" else "stands for one part, as in acme/*/*"
        raise Mistake(f"the {what} {text!r} holds **; write *, which {depth}")
    if re.search(r"//|(?:^|/)\.\.?(?:/|$)", text):
        raise Mistake(f"the {what} {text!r} has an empty part or one of dots; write it plainly")


def action_of(given: dict[str, object], default: str) -> HostAction:
    word = as_string(given.get("action", default), "action")
    ask = as_boolean(given.get("ask", False), "ask")
    if word in ("ask", "prompt"):
        raise Mistake(f"unknown action {word!r}; did you mean ask=True?")
    if one_of(word, "action", ("allow", "deny")) == "allow":
        return "ask" if ask else "allow"
    if ask:
        raise Mistake('ask=True does not apply with action="deny", since nothing connects')
    return "deny"


BUILTINS: dict[str, Callable[[Draft, Call], None]] = {
    "host": host,
    "registry": registry,
    "default_host": default_host,
}
