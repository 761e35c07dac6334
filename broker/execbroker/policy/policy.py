"""A set of rules, and the verdict that they give."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import astuple

from ..base import locations
from ..base.text import say
from ..errors import RulesError
from ..model import ExecRequest, Grant, Verdict
from .called_as import basename, views
from .execs.codex_matching import CodexNarrow, CodexWide, PrefixRule
from .execs.rules import Draft, Rule
from .execs.verdicts import combine
from .floor import floor
from .hosts.judge import HostVerdict
from .hosts.rules import HostRule
from .loading import codex, files, language

if TYPE_CHECKING:
    from .execs.explanation import Explanation

_DEFAULT = Verdict(action="run", decided_by="default")
_loaded: weakref.WeakValueDictionary[int, Policy] = weakref.WeakValueDictionary()


def loaded_files() -> tuple[str, ...]:
    """The files of every policy that this process still holds."""
    # `valuerefs` takes a copy, so another thread may load a policy meanwhile.
    policies = [policy for ref in _loaded.valuerefs() if (policy := ref()) is not None]
    return tuple(dict.fromkeys(path for policy in policies for path in policy.files))


class Policy:
    """Rules, ready to judge. `Policy()` has none, and lets all but the floor run in the sandbox."""

    def __init__(self) -> None:
        self._origin = files.Origin()
        self._rules: tuple[Rule, ...] = ()
        self._warnings: tuple[str, ...] = ()
        self._default = _DEFAULT
        self._hosts: tuple[HostRule, ...] = ()
        self._default_host: HostVerdict | None = None
        self._wide = CodexWide()
        self._narrow = CodexNarrow()
        self._names: frozenset[str] = frozenset()  # the base names that any rule could match
        self._caseless = False
        self._has_starter = False

    @classmethod
    def load(cls, *paths: str | os.PathLike[str]) -> Policy:
        """The rules of all these files. Raises `RulesError` if any is bad."""
        return evaluated(files.read_named([os.fspath(path) for path in paths]), cls)

    @classmethod
    def load_user(cls) -> Policy:
        """The rules of `rules/*.rules` in the user's config folder, if there are any.

        A copy of an earlier release's starter is migrated first, and a line on stderr says so.
        """
        return evaluated(read_user_folder(), cls)

    @classmethod
    def parse(cls, text: str, name: str = "<rules>") -> Policy:
        """The rules in `text`. Verdicts and errors cite it as `name`."""
        draft = Draft()
        language.evaluate(text, name, name, draft)
        return cls._of(draft)

    @classmethod
    def _of(cls, draft: Draft) -> Policy:
        policy = cls()
        policy._rules, policy._warnings = tuple(draft.rules), tuple(draft.warnings)
        policy._default, policy._has_starter = draft.default or _DEFAULT, draft.starter is not None
        policy._hosts, policy._default_host = tuple(draft.hosts), draft.default_host
        for place, rule in enumerate(draft.rules):
            # A rule that asks is in both: it asks widely, and permits narrowly.
            if rule.restricts:
                policy._wide.add(place, rule)
            if rule.action != "deny":
                policy._narrow.add(place, rule)
        programs = [program for rule in draft.rules for program in rule.programs]
        policy._names = frozenset(map(basename, (*programs, *policy._wide.linked_files)))
        policy._caseless = any(isinstance(r, PrefixRule) and r.canonical for r in draft.rules)
        return policy

    @property
    def files(self) -> tuple[str, ...]:
        """The absolute paths of the files loaded."""
        return tuple(file.path for file in self._origin.files)

    @property
    def grants(self) -> tuple[Grant, ...]:
        """Every rule's grant."""
        return tuple(rule.grant for rule in self._rules if rule.grant is not None)

    @property
    def asks(self) -> bool:
        """Whether any rule, or the default, asks a person."""
        # Whether a Codex `network_rule` asks depends on the settings, so it does not count here.
        hosts = (self._default_host, *(rule for rule in self._hosts if not rule.codex))
        return (
            self._default.ask
            or any(rule.ask for rule in self._rules)
            or any(each and each.action == "ask" for each in hosts)
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        """What loaded, but will not do what its author may expect."""
        return self._warnings

    def __call__(self, request: ExecRequest) -> Verdict:
        if denial := floor(request):
            return denial
        if self._rules and (self._caseless or self._is_named(request)):
            restricting, permitting = self._wide.find(request), self._narrow.find(request)
            return combine(request, restricting, permitting, self._default)
        return combine(request, [], [], self._default)

    def _is_named(self, request: ExecRequest) -> bool:
        """Whether any rule could be about this exec. For most, none is."""
        for _, file, called, _ in views(request):
            if basename(file) in self._names or not self._names.isdisjoint(called):
                return True
        return False

    def explain(self, request: ExecRequest) -> Explanation:
        """The rules that match, and why each other rule for the program does not."""
        from .execs.explanation import explain

        return explain(request, self._rules, self._wide, self._narrow)


def read_user_folder(tell: Callable[[str], object] = say) -> files.Origin:
    """The user's rules files, once those that an earlier release's `init` wrote are migrated."""
    folder = str(locations.config_dir() / "rules")
    origin = files.read_folder(folder)
    if not (old := [file.label for file in origin.files if files.needs_migration(file)]):
        return origin
    from .loading.migration import migrate

    migrate(folder, old, tell)
    return files.read_folder(folder)


def evaluated(
    origin: files.Origin,
    kind: type[Policy] = Policy,
    skip: Callable[[RulesError], None] | None = None,
) -> Policy:
    """The rules of files that have been read. A bad one is an error, or with `skip`, left out."""
    draft = Draft()
    for file in origin.files:
        before = Draft(*map(copy.copy, astuple(draft)))
        try:
            language.evaluate(file.text, file.name, file.label, draft)
        except RulesError as error:
            if skip is None:
                raise
            skip(error)
            draft = before
    policy = kind._of(draft)  # noqa: SLF001
    policy._origin = origin  # noqa: SLF001
    if skip is None:  # Otherwise these are a project's rules, which no function can consult.
        _loaded[id(policy)] = policy
    return policy


def origin_of(policy: Policy) -> files.Origin:
    return policy._origin  # noqa: SLF001


def has_starter(policy: Policy) -> bool:
    return policy._has_starter  # noqa: SLF001


def escalated_programs(policy: Policy) -> tuple[str, ...]:
    """The programs that its rules escalate, as names or absolute paths."""
    rules = policy._rules  # noqa: SLF001
    return tuple(name for rule in rules if rule.action == "escalate" for name in rule.programs)


def restricts_execs(policy: Policy) -> bool:
    """Whether a rule or the default denies an exec or asks about one."""
    default, rules = policy._default, policy._rules  # noqa: SLF001
    return default.action == "deny" or default.ask or any(rule.restricts for rule in rules)


def host_rules(policy: Policy, *, codex_rules: bool) -> tuple[list[HostRule], HostVerdict | None]:
    """Its rules about hosts that count under this setting, and its `default_host()`."""
    rules, default = policy._hosts, policy._default_host  # noqa: SLF001
    return [r for r in rules if codex_rules or not r.codex or r.action == "deny"], default


def warnings_under(policy: Policy, *, codex_rules: bool) -> list[str]:
    """Its warnings, without those that this setting answers."""
    return [w for w in policy.warnings if not (codex_rules and w.endswith(codex.NEEDS_SETTING))]
