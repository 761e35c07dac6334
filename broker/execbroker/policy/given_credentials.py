"""The credentials that an application gives, which must pass the same checks as a rule's."""

from __future__ import annotations

import os
from collections.abc import Iterable

from msgspec.structs import replace

from ..base import locations
from ..errors import BrokerError
from ..secrets.tokens import as_token
from ..traffic import Credential
from .execs.rules import Draft
from .layers.administrator import TIGHTEN, Administrator
from .loading import requests
from .loading.builtins import Call, Mistake

_EXAMPLE = '[Credential("DEPLOY_TOKEN", hosts=["api.example"], value=token)]'


def checked(given: object, administrator: Administrator) -> tuple[Credential, ...]:
    """The argument `credentials`, in the form that rules give. Raises `BrokerError`."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    found: dict[str, Credential] = {}
    for each in given if is_list and isinstance(given, Iterable) else [given]:
        if not isinstance(each, Credential):
            raise BrokerError(f"credentials takes a list such as {_EXAMPLE}")
        credential = as_declared(each)
        if found.setdefault(credential.name, credential) is not credential:
            raise BrokerError(f"credentials has {credential.name} twice: list all its hosts in one")
        _require_allowed(credential, administrator)
    return tuple(found.values())


def as_declared(given: Credential) -> Credential:
    """The credential with its hosts in canonical form. Raises `BrokerError`."""
    try:
        return _as_declared(given)
    except (Mistake, BrokerError) as error:
        # What is no variable's name may be the value, in the wrong place.
        is_name = isinstance(given.name, str) and given.name.isidentifier()
        subject = f"the credential {given.name}" if is_name else "a credential"
        raise BrokerError(f"{subject} is refused: {error}") from None


def _as_declared(given: Credential) -> Credential:
    if sum(each is not None for each in (given.value, given.file, given.command)) > 1:
        raise Mistake("give only one of value, file and command")
    if not isinstance(given.value, str | None):
        raise Mistake(f"its value must be text, not {type(given.value).__name__}")
    named = {
        name: _plain(value)
        for name in ("name", "hosts", "header", "file", "command", "ask")
        if (value := getattr(given, name)) is not None
    }
    if isinstance(file := named.get("file"), str) and file and not file.startswith("~/"):
        named["file"] = os.path.join(os.getcwd(), file)
    draft = Draft()
    requests.credential(draft, Call("credential", [], named))
    value = None if given.value is None else as_token(given.value, "its value")
    return replace(draft.credentials[0], value=value, source=given.source)


def _plain(value: object) -> object:
    """A Python value as a rules file would have it."""
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _require_allowed(credential: Credential, administrator: Administrator) -> None:
    refused, where = f"the credential {credential.name} is refused", locations.ADMINISTRATOR
    if administrator.tightens:
        raise BrokerError(f"{refused}: {TIGHTEN} (see {where})")
    for entry in credential.hosts:
        try:
            rule = administrator.denial_of(entry.removeprefix("http://"))
        except ValueError:  # It is this machine with no port, so each connection is judged.
            continue
        if rule:
            raise BrokerError(f"{refused}: the administrator denies {entry} at {rule}")
