"""Turns a summary of logs into the text of a rules file."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..base.text import command_line, printable
from ..errors import RulesError
from ..model import Grant
from ..policy import Policy
from ..policy.called_as import basename
from ..policy.hosts.rules import rule_text
from .usage import Shape, Terms, Usage, Use, Words, lasting, nameable, narrowest

_WIDTH = 100
_LONGEST_EXAMPLE = 70
_DEFAULT = 'default(action="deny")'


def _escape(char: str) -> str:
    if char in '"\\':
        return "\\" + char
    return char if char.isprintable() else f"\\U{ord(char):08x}"


def _literal(value: object) -> str:
    """A value as a Starlark literal. All text from a log must enter a rule through here."""
    if isinstance(value, str):
        return '"' + "".join(map(_escape, value)) + '"'
    if isinstance(value, Grant):
        parts = (f"{name}={_literal(each)}" for name, each in value.to_json().items() if each)
        return f"grant({', '.join(parts)})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return str(value if isinstance(value, int) else bool(value))


def _comment(text: str) -> str:
    text = printable(text)
    return f"# {text}" if len(text) <= 2 * _WIDTH else f"# {text[: 2 * _WIDTH]}..."


def _call(function: str, *positional: object, **named: object) -> str:
    pieces: list[str] = []
    for label, value in [*(("", v) for v in positional), *((f"{n}=", v) for n, v in named.items())]:
        if isinstance(value, list | tuple) and len(_literal(value)) > _WIDTH // 2:
            items = list(map(_literal, value))  # a long list may break between its items
            items[0], items[-1] = f"{label}[{items[0]}", items[-1] + "]"
            pieces += items if len(items) > 1 else [label + _literal(value)]
        else:
            pieces.append(label + _literal(value))
    lines = [f"{function}({pieces[0]}"]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) + 3 > _WIDTH:
            lines[-1] += ","
            lines.append(f"     {piece}")
        else:
            lines[-1] += f", {piece}"
    return "\n".join(lines) + ")"


def _rule(programs: object, args: object, example: Words = (), /, **named: object) -> str:
    """The text of one rule. It is test-loaded first, so one odd name cannot spoil the file."""
    positional = (programs, args) if args else (programs,)
    text = shlex.join(example)
    if example and len(text) <= _LONGEST_EXAMPLE and lasting(example) == example:
        with_example = _call("rule", *positional, **named, match=[text])
        if _loads(with_example):
            return with_example
    bare = _call("rule", *positional, **named)
    return bare if _loads(bare) else _comment(f"No rule can name this: {_literal(programs)}")


def _loads(text: str) -> bool:
    try:
        Policy.parse(text)
    except RulesError:
        return False
    return True


def _shaped(program: str, shape: Shape, args: Words, **named: object) -> str:
    if shape.exact:  # an exact rule needs no example
        return _rule(program, shape.args, exact=True, **named)
    return _rule(program, shape.args, (basename(program), *args), **named)


def _plain(usage: Usage, programs: list[str]) -> Iterator[str]:
    whole = [program for program in programs if Shape() in usage.plain[program]]
    odd = [each for each in whole if not nameable(each) or "*" in each or "?" in each]
    if names := [program for program in whole if program not in odd]:
        examples = ((basename(name), *usage.plain[name][Shape()]) for name in names)
        usable = (each for each in examples if lasting(each) == each)
        example = min(usable, key=lambda each: (len(each) == 1, len(" ".join(each))), default=())
        yield _rule(names if len(names) > 1 else names[0], (), example)
    yield from (_rule(program, ()) for program in odd)
    for program in sorted(set(programs) - set(whole)):
        shapes = usage.plain[program]
        single = sorted(shape for shape in shapes if len(shape.args) == 1 and not shape.exact)
        if single:
            words = [shape.args[0] for shape in single]
            example = (basename(program), *min((shapes[shape] for shape in single), key=len))
            yield _rule(program, [words] if len(words) > 1 else words, example)
        for shape in sorted(shapes.keys() - single):
            yield _shaped(program, shape, shapes[shape])


def _overlap(one: Shape, other: Shape) -> bool:
    short, long = sorted((one, other), key=lambda shape: (len(shape.args), shape.exact))
    return long.args[: len(short.args)] == short.args and (not short.exact or short == long)


def _special(usage: Usage, left_out: list[str]) -> Iterator[tuple[Terms, str]]:
    kinds: dict[tuple[str, Shape], set[Terms | None]] = defaultdict(set)
    for use in usage.special.values():
        kinds[basename(use.program), use.general].add(use.terms)
    for program, shapes in usage.plain.items():
        for shape in shapes:
            kinds[basename(program), shape].add(Terms())

    merged: dict[tuple[str, Shape, Terms], list[Use]] = defaultdict(list)
    for use in usage.special.values():
        if (terms := use.terms) is None:
            continue
        shape = narrowest(use.seen.argv[1:])
        privileged = terms.escalate or not terms.watch
        alone = len(kinds[basename(use.program), use.general]) == 1
        if terms.ask and alone and (use.general.args or not privileged):
            shape = use.general
        # The rule would also cover commands that nobody approved.
        elif privileged and not shape.exact:
            terms = terms._replace(ask=True)
        merged[use.program, shape, terms].append(use)

    # The grants of overlapping rules add up, so only the most restrictive of those rules is kept.
    taken: dict[str, list[tuple[Shape, Terms]]] = defaultdict(list)
    order = sorted(merged, key=lambda key: (key[0], key[2].grant is None, not key[2].ask, key[1]))
    for program, shape, terms in order:
        uses = merged[program, shape, terms]
        named: dict[str, object] = {"ask": True} if terms.ask else {}
        if terms.escalate:
            rivals = (s for s, t in taken[program] if t._replace(ask=terms.ask) != terms)
            if any(_overlap(shape, rival) for rival in rivals):
                left_out.append(_comment(f"escalated on other terms too: {_shown(uses[0])}"))
                continue
            taken[program].append((shape, terms))
            optional = {"grant": terms.grant, "env": terms.env, "writable": terms.writable}
            named = {"action": "escalate"} | named | {k: v for k, v in optional.items() if v}
            if lists := [use.children for use in uses if use.children is not None]:
                named["children"] = sorted({c for each in lists for c in each if nameable(c)})
        if not terms.watch:
            named["watch"] = False
        yield terms, _shaped(program, shape, uses[0].seen.argv[1:], **named)


def _shown(use: Use) -> str:
    return command_line((basename(use.seen.path), *use.seen.argv[1:]))


def _exceptions(usage: Usage, draft: Policy) -> Iterator[str]:
    """Rules for commands that were denied, but that the proposed rules would otherwise allow."""
    for use in usage.special.values():
        seen = use.seen
        if seen.action != "deny":
            continue
        verdict = draft(seen.request(None, "sandbox", bool(seen.writable)))
        if verdict.action == "deny" or (seen.refused and verdict.ask):
            continue
        how = {"ask": True} if seen.asked_where == "sandbox" else {"action": "deny"}
        yield _shaped(use.program, narrowest(seen.argv[1:]), seen.argv[1:], **how)


def _hosts(usage: Usage) -> Iterator[str]:
    for names, ports, ask in usage.hosts.groups():
        named = {"port": ports if len(ports) > 1 else ports[0], **({"ask": True} if ask else {})}
        yield _call("host", names if len(names) > 1 else names[0], **named)


def _if_it_loads(rule: str) -> str:
    return rule if _loads(rule) else _comment(f"No rule can say this: {' '.join(rule.split())}")


def _requests(usage: Usage) -> Iterator[str]:
    for terms, paths in usage.traffic.hosts():
        optional = {"paths": paths, "ask": terms.ask}
        named = {name: value for name, value in optional.items() if value}
        yield _call("host", terms.host, port=terms.port, methods=terms.methods, **named)


def _pushes(usage: Usage) -> Iterator[str]:
    for name, branches in usage.traffic.pushes():
        yield _call("git_push", name, **({"branches": branches} if branches else {"ask": True}))


def _section(title: str, lines: Iterable[str]) -> str:
    body = "\n".join(dict.fromkeys(lines))
    return f"\n# {title}\n{body}\n" if body else ""


def propose(usage: Usage) -> str:
    left_out = [
        _comment(f"{use.seen.approval}: {_shown(use)}")
        for use in usage.special.values()
        if use.terms is None and use.seen.approval is not None
    ]
    special = list(_special(usage, left_out))
    installed, built = sorted(usage.plain.keys() - usage.built), sorted(usage.built)
    connections = f" and {usage.hosts.connections} connections" if usage.hosts.connections else ""
    if usage.traffic.requests:
        connections = (
            f", {usage.hosts.connections} connections and {usage.traffic.requests} requests"
        )
    requests, pushes = (map(_if_it_loads, rules(usage)) for rules in (_requests, _pushes))
    text = (
        f"# Learned from {usage.execs} execs{connections}. Read it before you use it.\n{_DEFAULT}\n"
        + _section("Installed programs, in the sandbox.", _plain(usage, installed))
        + _section("Programs that the sandbox built or can change.", _plain(usage, built))
        + _section("Asked about, or unwatched.", (r for terms, r in special if not terms.escalate))
        + _section("Outside the sandbox.", (rule for terms, rule in special if terms.escalate))
        + _section("Hosts, on the ports that were used. The rest are denied.", _hosts(usage))
        + _section("Requests to opened hosts. The rest are denied.", requests)
        + _section("Pushes. Any other push to these repositories asks.", pushes)
    )
    spent = map(_comment, sorted(usage.traffic.credentials))
    text += _section("Credentials that were spent. Each needs its credential() or login().", spent)
    exceptions = _exceptions(usage, Policy.parse(text, "the learned rules"))
    text += _section("Denied before. These cover only the commands seen: widen them.", exceptions)
    text += _section("Not proposed, with how each question ended.", left_out)
    tried = (f"# {rule_text(host, port)}  # {why}" for host, port, why in usage.hosts.left_out())
    text += _section("Hosts that were tried, and are not proposed.", tried)
    sent = (_comment(f"{why}: {what}") for what, why in usage.traffic.left_out.items())
    return text + _section("Requests that were tried, and are not proposed.", sent)
