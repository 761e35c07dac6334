"""The files of authorities that tools' own settings name. Most take the place of a tool's roots."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...sandbox import Profile
from ...sandbox.table import Access
from . import roots

# Each key, with the variables that outrank it. pip and conda also obey REQUESTS_CA_BUNDLE first.
_KEYS = {
    "cafile": ("npm_config_cafile",),
    "sslcainfo": ("GIT_SSL_CAINFO",),
    "cainfo": ("CARGO_HTTP_CAINFO",),
    "http.cainfo": ("CARGO_HTTP_CAINFO",),
    "cert": ("PIP_CERT", "REQUESTS_CA_BUNDLE"),
    "ssl_verify": ("CONDA_SSL_VERIFY", "REQUESTS_CA_BUNDLE"),
    "httpscafilepath": ("YARN_HTTPS_CA_FILE_PATH",),
    "ssl_ca_cert": ("BUNDLE_SSL_CA_CERT",),
    "bundle_ssl_ca_cert": ("BUNDLE_SSL_CA_CERT",),
    "cacert": (),
    "ca_certificate": (),
}
_SETTING = rf"(?im)^([ \t]*)[-:]*({'|'.join(map(re.escape, _KEYS))})[ \t=:]+(.+)"
_INLINE = rb"(?m)^[ \t]*ca(?:\[\])?[ \t]*=(.*)"
_PROJECT = """.npmrc .yarnrc .yarnrc.yml .cargo/config.toml .bundle/config .venv/pip.conf
    venv/pip.conf .mvn/jvm.config gradle.properties"""


class Named(NamedTuple):
    path: str
    variables: tuple[str, ...]
    source: str
    is_general: bool
    """Whether it is for every host, and not for one URL."""


class ToolSettings:
    """The settings files that a sandbox reads, as they are when its session starts."""

    def __init__(self, profile: Profile) -> None:
        table, workspace = profile.paths, profile.workspace
        self._root = workspace.root
        self.users: dict[str, bytes] = {}
        """The user's own, and the machine's."""
        self.projects: dict[str, bytes] = {}
        """Those that a sandbox may have written."""
        files = profile.tool_files
        for path, text in (table.texts | files.texts).items():
            is_projects = path in files.above_workspace or table.lookup(path).opened_by
            (self.projects if is_projects else self.users)[path] = text
        paths = [f"{workspace.root}/{name}" for name in _PROJECT.split()]
        paths += [f"{workspace.git_common_dir}/config"] if workspace.git_common_dir else []
        for path in filter(os.path.exists, paths):
            if table.lookup(os.path.realpath(path)).access is not Access.HIDDEN:
                self.projects[path] = roots.read(path)

    def path(self, value: str) -> str:
        """Only HOME is looked up, as a project must learn nothing of the broker's variables."""
        return os.path.join(self._root, os.path.expanduser(re.sub(r"^\$\{?HOME\b\}?", "~", value)))

    def named(self, texts: Mapping[str, bytes]) -> Iterator[Named]:
        for source, raw in texts.items():
            lowered = raw.lower()  # Most files name none, and this is far quicker than the pattern.
            if not any(word in lowered for word in (b"cafile", b"cainfo", b"cert", b"ssl_verify")):
                continue
            for found in re.finditer(_SETTING, text := os.fsdecode(raw)):
                key = found[2].lower()
                # To any tool but pip, `cert` is the client's own certificate.
                if key == "cert" and not (source.endswith("pip.conf") or "[global]" in text):
                    continue
                value = re.split(r"\s[#;]", found[3])[0].strip().strip("\"'")
                value = os.path.expandvars(value) if source in self.users else value
                if os.path.exists(path := self.path(value)):
                    yield Named(path, _KEYS[key], source, _is_general(found, text))

    def inline(self) -> list[bytes]:
        """The certificates that npm's `ca` setting spells out."""
        texts = (text for path, text in (self.users | self.projects).items() if "npmrc" in path)
        values = (
            value for text in texts if b"-----" in text for value in re.findall(_INLINE, text)
        )
        return roots.certificates(value.replace(b"\\n", b"\n") for value in values)


def _is_general(setting: re.Match[str], text: str) -> bool:
    if setting[2].lower() == "httpscafilepath":  # Yarn indents the settings for one host.
        return not setting[1]
    sections = re.findall(r"(?m)^[ \t]*\[(.*)\]", text[: setting.start()])
    return not (sections and '"' in sections[-1])  # as in git's [http "https://HOST"]
