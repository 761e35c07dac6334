"""Copying settings and shell start-up files less their secrets, along with what they name."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from msgspec.structs import replace

from ...errors import SandboxError
from ..entries import Effect, Entry, Origin
from ..gitfiles import read_config, read_text
from .credentials import cleaned, has_secret
from .opening import Opening
from .programs import Programs
from .redaction import Format, gitconfig, shell

_GIT_FILES = """core.excludesfile core.attributesfile commit.template mailmap.file diff.orderfile
    blame.ignorerevsfile gpg.ssh.allowedsignersfile"""
_GIT_COMMANDS = ("alias.", "core.editor", "core.pager", "diff.", "filter.", "merge.", "sequence.")
_CERTIFICATE_KEYS = (
    *("cert", "cacert", "cafile", "cainfo", "capath", "ca_certificate", "cafilepath"),
    *("httpscafilepath", "sslcainfo", "sslcapath", "ssl_ca_cert", "ssl_verify"),
)
_VARIABLE = r"\$(\w+)|\$\{(\w+)(?::?-([^{}]*))?\}"


class Copies:
    def __init__(self, opening: Opening, programs: Programs) -> None:
        self._opening = opening
        self._programs = programs
        self._seen: set[str] = set()
        self.texts: dict[str, bytes] = {}
        """What the sandbox reads in each settings file, whether or not that takes a copy."""

    def copy(
        self,
        path: str,
        clean: Format,
        why: str,
        *,
        awaited: bool = False,
        meanwhile: bytes | None = None,
        takes_logins: bool = False,
    ) -> None:
        """With `awaited`, a missing file gets an entry too, and holds `meanwhile` for now."""
        opening = self._opening
        real = opening.reach(path)
        if not real or real in self._seen:
            return
        self._seen.add(real)
        text = opening.table.texts.get(real)
        if text is None and not opening.table.lookup(real).hidden_by:
            is_closed = opening.is_closed(real)
            if os.path.isfile(real) and os.access(real, os.R_OK):
                entry = cleaned(real, clean, why)
                text = entry.text
                if is_closed or takes_logins or has_secret(entry):
                    opening.hidden[real] = entry
            elif awaited and is_closed and not os.path.lexists(real):
                entry = Entry(real, Effect.HIDE, Origin.CREDENTIAL, clean=clean, why=why)
                opening.hidden[real] = replace(entry, masked=True, text=meanwhile)
            elif takes_logins and opening.reason(real) and not os.path.lexists(real):
                entry = Entry(real, Effect.HIDE, Origin.TOOL, clean=clean, why=why)
                opening.hidden[real] = replace(entry, masked=True)
        if text:
            self.texts[real] = text
            self._follow(path, os.fsdecode(text), clean)

    def _follow(self, path: str, text: str, clean: Format) -> None:
        why = f"named in {self._opening.short(path)}"
        if clean is gitconfig:
            with suppress(SandboxError):
                self._follow_git(path, why)
        if clean is shell:
            for name in _sourced(text):
                # A toolchain's own scripts, such as nvm.sh, are long and open already.
                if (real := self._opening.reach(name)) and self._opening.is_closed(real):
                    self.copy(name, shell, why)
        elif clean is not str:
            for line in text.splitlines():
                words = line.replace("=", " ").replace(": ", " ").split(None, 1)
                if len(words) == 2 and words[0].strip('-:"').lower() in _CERTIFICATE_KEYS:
                    self.certificates(_expanded(words[1].strip(), {}), why)

    def _follow_git(self, path: str, why: str) -> None:
        for key, values in read_config(path).items():
            for value in filter(None, values):
                named = os.path.expanduser(value.removeprefix(":(optional)"))
                if key in ("include.path", "includeif.path"):
                    included = os.path.join(os.path.dirname(path), named)
                    self.copy(included, gitconfig, why, awaited=True)
                elif key in _GIT_FILES.split():
                    self.copy(named, str, why, awaited=True)
                elif key == "core.hookspath":
                    self._programs.folder(named, why)
                elif key == "init.templatedir":
                    self._opening.show(named, why)
                    self._programs.folder(f"{named}/hooks", why)
                    self.copy(f"{named}/config", gitconfig, why)
                elif key.startswith(_GIT_COMMANDS) and (words := value.lstrip("!").split()):
                    self._programs.program(_expanded(words[0], {}), why)

    def certificates(self, path: str, why: str) -> None:
        """Open the certificates of authorities, but no file that also holds a key."""
        if (real := self._opening.reach(path)) and self._opening.is_closed(real):
            names = self._opening.places.names(real) or ()
            # OpenSSL looks in a folder only for names that are hashes.
            hashed = [f"{real}/{n}" for n in names if re.fullmatch(r"[0-9a-f]{8}\.\d+", n)]
            for file in filter(None, map(self._opening.reach, hashed or [real])):
                text = read_text(file) if self._opening.is_closed(file) else ""
                if "CERTIFICATE-----" in text and "PRIVATE KEY-----" not in text:
                    self._opening.show(file, why)


def _sourced(text: str) -> list[str]:
    """The files that a script reads, as far as that can be told without running it."""
    known: dict[str, str] = {}
    found = []
    for line in text.splitlines():
        words = line.partition(" #")[0].replace(";", " ; ").split()
        if not words or words[0].startswith("#"):
            continue
        name, equals, value = words[-1].partition("=")
        if equals and words[:-1] in ([], ["export"]):
            known[name] = _expanded(value, known)
        for before, word, after in zip([";", *words], words, words[1:], strict=False):
            if word in (".", "\\.", "source") and before in (";", "&&", "||", "{", "then", "else"):
                found.append(_expanded(after, known))
    return found


def _expanded(word: str, known: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        usual = _expanded(found[3], known) if found[3] else "\0"  # No path holds a NUL.
        return known.get(name) or os.environ.get(name) or usual

    word = word.replace('"', "").replace("'", "")
    if word.startswith(("~/", "$HOME/")):
        word = os.path.expanduser(f"~/{word.partition('/')[2]}")
    return re.sub(_VARIABLE, value, word) if "$" in word else word
