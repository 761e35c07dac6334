"""A set of rules, and the verdict that they give."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter

from ..model import Action, ExecRequest, Grant, Verdict
from ..text import printable
from . import files, language
from .matching import Narrow, Wide
from .rules import Rule

_DEFAULT = Verdict(action="run", decided_by="default")


class Policy:
    """Rules, ready to judge. `Policy()` has none, and lets everything run in the sandbox."""

    def __init__(self) -> None:
        self._files: tuple[str, ...] = ()
        self._wide = Wide()
        self._narrow = Narrow()

    @classmethod
    def load(cls, *paths: str | os.PathLike[str]) -> Policy:
        """The rules of all these files. Raises `RulesError` if any is bad."""
        given = {files.absolute(os.fspath(path)): os.fspath(path) for path in paths}
        uses = Counter(map(os.path.basename, given))
        rules: list[Rule] = []
        for absolute, path in given.items():
            name = os.path.basename(absolute)
            rules += language.evaluate(files.read(path), path, name if uses[name] == 1 else path)
        policy = cls._of(rules)
        policy._files = tuple(given)
        return policy

    @classmethod
    def load_user(cls) -> Policy:
        """The rules of `rules/*.rules` in the user's config folder, if there are any."""
        return cls.load(*files.user_files())

    @classmethod
    def parse(cls, text: str, name: str = "<rules>") -> Policy:
        """The rules in `text`. Verdicts and errors cite it as `name`."""
        return cls._of(language.evaluate(text, name, name))

    @classmethod
    def _of(cls, rules: Iterable[Rule]) -> Policy:
        policy = cls()
        for place, rule in enumerate(rules):
            (policy._wide if rule.action == "deny" else policy._narrow).add(place, rule)
        return policy

    @property
    def files(self) -> tuple[str, ...]:
        """The absolute paths of the files loaded."""
        return self._files

    @property
    def grants(self) -> tuple[Grant, ...]:
        """Every rule's grant."""
        return ()

    def __call__(self, request: ExecRequest) -> Verdict:
        if denying := self._wide.find(request):
            _, rule, name = min(denying, key=itemgetter(0))
            reason = rule.reason or printable(f"{name} is denied by {rule.source}")
            return _verdict("deny", rule, name, reason)

        permitting = self._narrow.find(request)
        if not permitting:
            return _DEFAULT
        escalating = [match for match in permitting if match[1].action == "escalate"]
        # Only rules of the winning action count: two must not add up to unwatched on the host.
        deciding = escalating or permitting
        unwatched = [match for match in deciding if not match[1].watch]
        _, rule, name = (unwatched or deciding)[0]
        if not escalating and not unwatched:
            return _verdict("run", rule, name, rule.reason)
        if request.writable:
            what = request.path + (" or its interpreter" if request.interpreter else "")
            outcome = "not escalated" if escalating else "still watched"
            reason = f"{outcome}, since the sandbox can write or replace {printable(what)}"
            return _verdict("run", rule, name, reason)
        env = dict.fromkeys(variable for _, each, _ in escalating for variable in each.env)
        return _verdict(rule.action, rule, name, rule.reason, tuple(env), watch=not unwatched)


def _verdict(
    action: Action,
    rule: Rule,
    name: str,
    reason: str,
    env: tuple[str, ...] = (),
    *,
    watch: bool = True,
) -> Verdict:
    return Verdict(
        action=action,
        reason=reason,
        rule=rule.source,
        env=env,
        watch=watch,
        name=name,
        decided_by="rule",
    )
