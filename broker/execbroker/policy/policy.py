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
from .execs.codex_matching import PrefixRule
from .execs.matching import Narrow, Wide
from .execs.rules import Draft
from .execs.verdicts import combine
from .floor import floor
from .hosts.judge import HostVerdict
from .hosts.rules import HostRule
from .loading import files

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
        self._draft = Draft()
        self._wide = Wide()
        self._narrow = Narrow()
        self._names: frozenset[str] = frozenset()  # the base names that any rule could match
        self._caseless = False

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
        from .loading import language

        draft = Draft()
        language.evaluate(text, name, name, draft)
        return cls._of(draft)

    @classmethod
    def _of(cls, draft: Draft) -> Policy:
        policy = cls()
        policy._draft = draft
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
        return tuple(rule.grant for rule in self._draft.rules if rule.grant is not None)

    @property
    def asks(self) -> bool:
        """Whether any rule, or the default, asks a person."""
        draft = self._draft
        # Whether a Codex `network_rule` asks depends on the settings, so it does not count here.
        hosts = (draft.default_host, *(rule for rule in draft.hosts if not rule.codex))
        return (
            (draft.default or _DEFAULT).ask
            or any(rule.ask for rule in draft.rules)
            or any(each.ask for each in draft.credentials)
            or any(each and each.action == "ask" for each in hosts)
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        """What loaded, but will not do what its author may expect."""
        return tuple(self._draft.warnings)

    def __call__(self, request: ExecRequest) -> Verdict:
        if denial := floor(request):
            return denial
        default = self._draft.default or _DEFAULT
        if self._draft.rules and (self._caseless or self._is_named(request)):
            restricting, permitting = self._wide.find(request), self._narrow.find(request)
            return combine(request, restricting, permitting, default)
        return combine(request, [], [], default)

    def _is_named(self, request: ExecRequest) -> bool:
        """Whether any rule could be about this exec. For most, none is."""
        for _, file, called, _ in views(request):
            if basename(file) in self._names or not self._names.isdisjoint(called):
                return True
        return False

    def explain(self, request: ExecRequest) -> Explanation:
        """The rules that match, and why each other rule for the program does not."""
        from .execs.explanation import explain

        return explain(request, self._draft.rules, self._wide, self._narrow)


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
        from .loading import language  # A user may have no rules.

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


def draft_of(policy: Policy) -> Draft:
    """What its files said. The caller must not change it."""
    return policy._draft  # noqa: SLF001


def host_rules(policy: Policy, *, codex_rules: bool) -> tuple[list[HostRule], HostVerdict | None]:
    """Its rules about hosts that count under this setting, and its `default_host()`."""
    draft = draft_of(policy)
    rules = [r for r in draft.hosts if codex_rules or not r.codex or r.action == "deny"]
    return rules, draft.default_host


def warnings_under(policy: Policy, *, codex_rules: bool) -> list[str]:
    """Its warnings, without those that this setting answers."""
    if not codex_rules:
        return list(policy.warnings)
    from .loading.codex import NEEDS_SETTING

    return [warning for warning in policy.warnings if not warning.endswith(NEEDS_SETTING)]
