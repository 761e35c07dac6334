"""The one AWS profile that an agent uses, without the user's other accounts."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..base.paths import touches
from ..base.text import quote
from ..errors import BrokerError
from .copies import read

_SECTION = re.compile(r"(?m)^[ \t]*\[([^\]\n]*)\].*(?:\n(?![ \t]*\[).*)*\n?")
_SETTING = re.compile(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(\S+)")


def _sections(path: str) -> dict[str, str]:
    found: dict[str, str] = {}
    with suppress(OSError):
        for section in _SECTION.finditer(os.fsdecode(read(path) or b"")):
            name = " ".join(section[1].replace('"', "").split())
            found[name] = found.get(name, "") + section[0].rstrip() + "\n"
    return found


class AwsProfile:
    def __init__(self, variables: Mapping[str, str], writable: Sequence[str]) -> None:
        config, credentials = (
            os.path.expanduser(variables.get(variable) or f"~/.aws/{name}")
            for variable, name in (
                ("AWS_CONFIG_FILE", "config"),
                ("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
            )
        )
        for path in (config, credentials):
            if touches(os.path.abspath(path), writable):
                raise BrokerError(
                    f"commands could write {quote(path)}, and so choose which of your credentials"
                    " the agent gets: keep it outside the workspace"
                )
        name = variables.get("AWS_PROFILE") or "default"
        wanted, settings = [name, f"profile {name}"], []
        sections = {path: _sections(path) for path in (config, credentials)}
        for section in wanted:  # It grows.
            for each in sections.values():
                settings += (found := _SETTING.findall(each.get(section, "")))
                for key, value in found:
                    more = {
                        "source_profile": [value, f"profile {value}"],
                        "sso_session": [f"sso-session {value}"],
                        "services": [f"services {value}"],
                    }
                    wanted += [new for new in more.get(key, ()) if new not in wanted]
        self.regions = [value for key, value in settings if key in ("region", "sso_region")]
        self.parts = {
            path: os.fsencode("".join(text for name, text in each.items() if name in wanted))
            for path, each in sections.items()
        }
        """What the agent gets of each file."""
        cached = (value for key, value in settings if key in ("sso_session", "sso_start_url"))
        names = (hashlib.sha1(os.fsencode(each), usedforsecurity=False) for each in cached)
        self.tokens = [f"~/.aws/sso/cache/{name.hexdigest()}.json" for name in names]
        """The files that it gets whole."""
        self.tokens += (value for key, value in settings if key == "web_identity_token_file")
        self.tokens.append(variables.get("AWS_WEB_IDENTITY_TOKEN_FILE", ""))
