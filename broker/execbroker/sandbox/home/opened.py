"""What a sandbox sees beyond the system's folders and its own: toolchains, caches and settings."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import partial

from ...base.paths import ancestors
from ..entries import Entry
from ..profile import ToolFiles
from ..table import PathTable
from .catalogue import GIT_CONFIGS, INHERITED, OF_AN_INSTALLATION
from .copies import Copies
from .opening import Opening
from .programs import Programs
from .record import Settings, Tool
from .redaction import Format, gitconfig, shell
from .tools import tools

_INSTALLATIONS = """VIRTUAL_ENV CONDA_PREFIX PYTHONHOME JAVA_HOME JDK_HOME GRAALVM_HOME GOROOT
    MAVEN_HOME M2_HOME GRADLE_HOME ANT_HOME KOTLIN_HOME SCALA_HOME CUDA_HOME CUDA_PATH
    CMAKE_PREFIX_PATH"""
_LIBRARIES = """PYTHONPATH LD_LIBRARY_PATH LD_PRELOAD LIBRARY_PATH CPATH C_INCLUDE_PATH
    CPLUS_INCLUDE_PATH PKG_CONFIG_PATH NODE_PATH PERL5LIB RUBYLIB CLASSPATH MANPATH LOCPATH
    PIP_FIND_LINKS UV_FIND_LINKS"""
_CERTIFICATES = """SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE
    PIP_CERT GIT_SSL_CAINFO GIT_SSL_CAPATH CARGO_HTTP_CAINFO AWS_CA_BUNDLE NIX_SSL_CERT_FILE
    DENO_CERT npm_config_cafile NPM_CONFIG_CAFILE CONDA_SSL_VERIFY"""


def opened(table: PathTable) -> tuple[list[Entry], dict[str, str], ToolFiles]:
    """The entries to add to `table`, the text of each link on the way to them, and the settings."""
    opening = Opening(table)
    records = tools()
    toolchains: list[str] = []
    for tool in records:
        for path in opening.places.existing(tool, tool.shown):
            toolchains += filter(None, [opening.show(path, tool.name)])
        for path in opening.places.existing(tool, tool.extensions):
            opening.show_with_links(path, tool.name)
        _open_caches_and_installs(opening, tool)
    programs = Programs(opening, toolchains)
    copies = Copies(opening, programs)
    for folder in os.get_exec_path():
        programs.folder(folder)
    for variables, open_path in (
        (_INSTALLATIONS, programs.installation),
        (_LIBRARIES, programs.libraries),
        (_CERTIFICATES, copies.certificates),
    ):
        for variable in variables.split():
            for path in filter(None, os.environ.get(variable, "").split(os.pathsep)):
                open_path(path, f"named in {variable}")
    for tool in records:
        for path in filter(os.path.islink, opening.places.existing(tool, tool.versions)):
            programs.toolchain(path, f"linked from {opening.short(path)}")
        for settings in tool.settings:
            copy = partial(copies.copy, takes_logins=settings.takes_logins)
            for path in opening.places.of_settings(tool, settings, missing=True):
                folder, _, name = path.rpartition("/")
                if name in (opening.places.names(folder) or ()):
                    if settings.clean is not shell or not path.startswith("/etc/"):
                        copy(path, settings.clean, tool.name)
                # In a closed folder of the tool's own, a missing file would seem to be denied.
                elif settings.takes_logins or not (
                    folder in opening.shared or folder.startswith("/etc")
                ):
                    blank = b"" if settings.is_needed else None
                    copy(path, settings.clean, tool.name, awaited=True, meanwhile=blank)
    for place in GIT_CONFIGS.split():
        copies.copy(Tool("git").in_use(place), gitconfig, "git", awaited=True)
    own = set(copies.texts)
    for folder in ancestors(table.names.workspace.root or "/"):
        for path, clean in _found(opening, folder, INHERITED):
            # A folder above may have been a workspace, where a sandbox could leave any link.
            is_namesake = _bare_name(opening.resolve(path) or "") == _bare_name(path)
            if folder in opening.homes or is_namesake:
                copies.copy(path, clean, "above the workspace")
    above = frozenset(copies.texts.keys() - own)
    for root, why in list(programs.installations.items()):
        for path, clean in _found(opening, root, OF_AN_INSTALLATION):
            if opening.resolve(path) == path:
                copies.copy(path, clean, why)
    return opening.entries(), opening.links, ToolFiles(copies.texts, above)


def _found(
    opening: Opening, folder: str, kinds: Iterable[Settings]
) -> Iterator[tuple[str, Format]]:
    for settings in kinds:
        for place in settings.places.split():
            yield from ((path, settings.clean) for path in opening.places.below(folder, place))


def _bare_name(path: str) -> str:
    return os.path.basename(path).lstrip(".")


def _open_caches_and_installs(opening: Opening, tool: Tool) -> None:
    for cache in tool.caches:
        moved = "" if cache.fixed else tool.in_use(f"${cache.variable}")
        folder = moved or tool.in_use(cache.usual)
        if folder and (real := opening.show(f"{folder}/{cache.part}", tool.name)) and cache.holds:
            _hide_the_rest(opening, tool, cache.holds, real)
    for install in tool.installs:
        if install.opens and (not install.named_in or opening.resolve(install.named_in)):
            real = opening.show(tool.in_use(install.place), tool.name)
            if real and install.holds:
                _hide_the_rest(opening, tool, install.holds, real)


def _hide_the_rest(opening: Opening, tool: Tool, holds: str, real: str) -> None:
    """A tool must find its folder whole in order to write there, so the rest is taken out of it."""
    if opening.reason(real):
        # The user may log in while the session runs.
        logins = (name for name in tool.credentials.split() if name[0] not in "~$/")
        names = {*(opening.places.names(real) or ()), *logins}
        for name in sorted(names - set(holds.split())):
            opening.hide(f"{real}/{name}", tool.name)
