"""The container backend: Docker or Podman, with the image's files in place of the machine's."""

from __future__ import annotations

import binascii
import json
import math
import os
import re
import socket
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from ...base import derived, locations
from ...base.paths import within, within_any
from ...base.text import printable, quote
from ...errors import SandboxError
from ...settings import Settings
from .. import system_files
from ..backend import Backend, Launch, own_words, reach_of, trusted_program
from ..entries import Effect, Origin
from ..helpers import run_helper
from ..profile import Profile
from ..protect.stubs import Stubs
from ..scratch import Scratch
from ..table import PRIVATE, Access, PathTable
from ..workspace import Workspace
from .container_launch import START_PATIENCE, ContainerLaunch
from .landlock import socket_gaps
from .layout import Layout, present_layout
from .scaffold import FILE_STUB_MODE, FILE_STUB_SIZE, PASSAGE_MODE
from .upkeep import Mounts

STAND_INS = "/.execbroker/bin"  # the keeper knows this name too
_OWN = os.path.dirname(STAND_INS)
_ENGINES = ("podman", "docker")  # in this order, since `docker` may be Podman under that name
_PATIENCE = 30  # seconds for the engine to answer a question
_NOT_FOUND = 127  # an engine's status if the image lacks the program
_SPARE_MEMORY = 256 << 20
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ENGINE_VARIABLES = ("DOCKER_", "CONTAINER_", "CONTAINERS_", "PODMAN_", "STORAGE_", "DBUS_")
_CLIENT_VARIABLES = ("HOME", "USER", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME")
# They name the machine's programs and libraries, which are not there.
_HOST_VARIABLES = frozenset(
    {"SHELL", "BASH_ENV", "ENV", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONHOME", "VIRTUAL_ENV"}
)
_CONFINED = (
    *("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    # SELinux would refuse the mounts, unless the user's own files were relabelled.
    *("--security-opt=label=disable", "--log-driver=none", "--workdir=/"),
    # The keeper must be the first process, and the only one until it has called.
    *("--init=false", "--no-healthcheck"),
)
# An image that lacks a shell or either program seems to have none of the files.
_LIST_FILES = r"""IFS=; for pattern; do for path in $pattern; do
    [ -f "$path" ] && printf '%s\0%s\0%s\0' "$path" "$(readlink -f "$path")" "$(base64 <"$path")"
done; done; exit 0"""


@dataclass(frozen=True)
class Image:
    """An image that an engine has, and how to run that engine."""

    engine: str
    client: tuple[str, ...]
    id: str
    env: dict[str, str]
    volumes: tuple[str, ...]


class Container(Backend):
    name = "container"
    mounts = shares_tmp = has_image = has_own_cgroup = True

    def __init__(self, workspace: Workspace | None, settings: Settings | None = None) -> None:
        super().__init__(workspace, settings)
        if not (image := self._settings.image):
            raise SandboxError('the container sandbox needs an image: set `image = "NAME"`')
        if image.startswith("-") or not image.isprintable():
            raise SandboxError(f"{quote(image)} cannot be the name of an image")
        self._name = image
        self._reach = reach_of(workspace)
        self.stand_ins: Iterable[str] = ()
        """Names to put at the end of PATH, so that a shell asks for what the image lacks."""

    @cached_property
    def image(self) -> Image:
        """From the first engine that has it. Nothing is ever pulled."""
        faults, chosen = [], self._settings.engine
        engines = _ENGINES if chosen == "auto" else (chosen,)
        for engine in engines:
            if client := self._client(engine):
                try:
                    return self._inspect(engine, client)
                except SandboxError as error:
                    faults.append(str(error))
        missing = f"found no {' or '.join(engines)} that the sandbox could not replace"
        fix = "install one, as with `sudo apt install podman`, or choose another sandbox"
        raise SandboxError("; ".join(faults) or f"{missing}: {fix}")

    def _client(self, engine: str) -> tuple[str, ...] | None:
        """The engine runs outside, so it and its helpers must be none of the sandbox's."""
        folders = [folder for folder in os.get_exec_path() if not self._reach.can_write(folder)]
        if not (program := trusted_program(engine, folders, self._reach)):
            return None
        env = {
            name: value
            for name, value in os.environ.items()
            if name in _CLIENT_VARIABLES or name.startswith(_ENGINE_VARIABLES)
        }
        env["PATH"] = ":".join(folders)
        return ("/usr/bin/env", "-i", *(f"{name}={value}" for name, value in env.items()), program)

    def _inspect(self, engine: str, client: tuple[str, ...]) -> Image:
        done = _ask(engine, client, "image", "inspect", self._name)
        if done.returncode:
            raise SandboxError(self._failure(engine, done.stderr))
        try:
            found = json.loads(done.stdout)[0]
            config = found.get("Config") or {}
            env = dict(entry.split("=", 1) for entry in config.get("Env") or () if "=" in entry)
            env.setdefault("PATH", _DEFAULT_PATH)
            return Image(engine, client, found["Id"], env, tuple(config.get("Volumes") or ()))
        except (ValueError, LookupError, AttributeError, TypeError):
            raise SandboxError(f"{engine} gave no description of {quote(self._name)}") from None

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        """Leave out those of the engine and of the machine's programs, and add the image's."""
        env = {
            name: value
            for name, value in variables.items()
            if name not in _HOST_VARIABLES and not name.startswith(_ENGINE_VARIABLES)
        }
        return env | self.image.env | {"PATH": f"{self.image.env['PATH']}:{STAND_INS}"}

    def image_files(self, patterns: Sequence[str]) -> dict[str, tuple[str, bytes]]:
        """This takes a container of its own, once for each image."""
        image = self.image

        def listing() -> bytes:
            argv = ["run", "--rm", "--pull=never", "--label=execbroker", "--network=none"]
            argv += [*_CONFINED, *self._engine_flags, "--entrypoint=/bin/sh", image.id]
            argv += ["-c", _LIST_FILES, "sh", *patterns]
            done = _ask(image.engine, image.client, *argv, patience=START_PATIENCE)
            if done.returncode not in (0, _NOT_FOUND):
                raise SandboxError(self._failure(image.engine, done.stderr))
            return os.fsencode(done.stdout)

        words = derived.cached((image.id, _LIST_FILES, patterns), listing).split(b"\0")
        found = {}
        for path, real, encoded in zip(words[::3], words[1::3], words[2::3], strict=False):
            with suppress(binascii.Error):
                if real.startswith(b"/") and (text := binascii.a2b_base64(encoded)):
                    found[os.fsdecode(path)] = os.fsdecode(real), text
        return found

    @contextmanager
    def launch(self, profile: Profile, command: Sequence[str]) -> Iterator[Launch]:
        image = self.image
        name = f"execbroker-{os.getpid()}-{os.urandom(5).hex()}"
        argv = [*image.client, "run", "--rm", "--pull=never", f"--name={name}"]
        argv += ["--label=execbroker", f"--label=execbroker.pid={os.getpid()}"]
        argv += [f"--label=execbroker.workspace={profile.workspace.root}"]
        argv += _CONFINED
        argv += [f"--network={'host' if profile.network else 'none'}", *self._engine_flags]
        argv += self.limit_flags
        argv += [f"--device={path}" for path in profile.devices]
        with ExitStack() as stack:
            table = profile.paths.current()
            stubs = stack.enter_context(Stubs(profile.workspace))
            stubs.add(table)
            scratch = Scratch()
            stack.callback(scratch.remove)
            layout = _layout(table)
            argv += _temporary(table, [path for path in profile.anchors if path not in layout])
            upkeep = stack.enter_context(Mounts(profile.paths, table, layout, stubs, shared(table)))

            def on_pid(pid: int) -> None:
                os.write(upkeep.info_fd, json.dumps({"child-pid": pid}).encode())

            own = f"{scratch.path}/own"
            try:
                os.makedirs(f"{own}/bin")
                for program in self.stand_ins:
                    os.symlink(locations.native("execbroker-keeper"), f"{own}/bin/{program}")
                argv += [_mount(own, _OWN, writable=False), *_mounts(table, layout, scratch.path)]
                if not profile.network:
                    with open(f"{scratch.path}/resolv.conf", "wb") as file:
                        file.write(system_files.RESOLVER_TEXT)
                    argv.append(_mount(file.name, system_files.RESOLV_CONF, writable=False))
                for path, source in profile.certificates.items():
                    if not within_any(path, shared(table)):  # A grant may bring the machine's.
                        argv.append(_mount(source, path, writable=False))
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(f"{own}/line")
                listener.listen(1)
                listener.setblocking(False)
            except OSError as error:
                raise SandboxError(f"cannot prepare the container: {error}") from None
            if list(command[:2]) == [locations.native("execbroker-keeper"), "--fd"]:
                seconds = math.ceil(min(self._settings.lifetime or 0, 2**31 - 1))
                command = [command[0], "--connect", f"{_OWN}/line", "--lifetime", str(seconds)]

            def remove() -> None:
                with suppress(SandboxError):
                    _ask(image.engine, image.client, "rm", "--force", "--volumes", name)

            # Landlock, for the machine's sockets in the workspace or on its network.
            argv += [f"--entrypoint={locations.native('execbroker-confine')}", image.id, "--scope"]
            argv += ["--traced"] if profile.stops else []
            for path in (_OWN, *table.paths(Effect.SOCKET)):
                argv += ["--socket", path]
            argv += ["--", *command]
            yield ContainerLaunch(
                argv,
                upkeep=upkeep,
                own_network=not profile.network,
                listener=listener,
                lifetime=self._settings.lifetime,
                on_pid=on_pid,
                remove=remove,
            )

    @cached_property
    def _engine_flags(self) -> list[str]:
        """What the engines do not share: above all, how to be the user who owns the workspace."""
        image, user = self.image, f"--user={os.getuid()}:{os.getgid()}"
        if image.engine == "podman":
            flags = ["--http-proxy=false", "--read-only-tmpfs=false", "--image-volume=ignore"]
            return [*flags, user, *(["--userns=keep-id"] if os.getuid() else [])]
        done = _ask("docker", image.client, "info", "--format", "{{json .SecurityOptions}}")
        if done.returncode:
            raise SandboxError(self._failure("docker", done.stderr))
        # Under rootless Docker the user is the container's root. `host` undoes userns-remap.
        return ["--user=0:0"] if "name=rootless" in done.stdout else [user, "--userns=host"]

    @cached_property
    def limit_flags(self) -> list[str]:
        """Ceilings a little above the session's limits, so that the keeper acts first and can say
        why. An engine that has no cgroups to use would refuse the flags, and so gets none."""
        limits, image = self._settings.limits, self.image
        if not limits.any:
            return []
        asked = "{{if .MemoryLimit}}memory{{end}} {{if .PidsLimit}}pids{{end}}"
        if image.engine == "podman":
            asked = "{{range .Host.CgroupControllers}}{{.}} {{end}}"
        usable = _ask(image.engine, image.client, "info", "--format", asked).stdout.split()
        flags = []
        if limits.memory and "memory" in usable:
            flags.append(f"--memory={limits.memory_bytes * 5 // 4 + _SPARE_MEMORY}")
        if limits.processes and "pids" in usable:
            flags.append(f"--pids-limit={limits.process_ceiling}")
        return flags

    def explain(self, stderr: str) -> str:
        return self._failure(self.image.engine, stderr)

    def _failure(self, engine: str, stderr: str) -> str:
        said, words = stderr.lower(), own_words(stderr)
        if re.search("no such image|image not known|failed to find image", said):
            name = printable(self._name)
            return f"{engine} has no image {quote(self._name)}: run `{engine} pull {name}`"
        if "docker.sock: connect: permission denied" in said:
            fix = "join the `docker` group, or use rootless Docker or Podman"
        elif re.search("cannot connect to|failed to connect to", said):
            fix = "start its service, or set `engine` to the other one"
        elif re.search("execbroker-keeper: connect|source path does not exist", said):
            fix = "the engine must run on this machine's kernel and see its files"
        elif re.search("subuid|newuidmap", said):
            fix = "install uidmap, and give the user a range in /etc/subuid and /etc/subgid"
        else:
            return f"{engine} cannot start the container: {words}"
        return f"{engine} cannot start the container: {fix} ({words})"

    def gaps(self) -> list[str]:
        gaps = socket_gaps("only the keeper refuses the machine's sockets in the workspace")
        if self.image.engine == "docker" and self.image.volumes:
            gaps.append(f"the image's volumes are writable: {quote(' '.join(self.image.volumes))}")
        if self.image.engine == "podman":
            gaps.append(
                "a command can use a user namespace to rename protected paths in the workspace: "
                "stopping that takes a seccomp_profile in containers.conf that refuses one"
            )
        return gaps


def shared(table: PathTable) -> tuple[str, ...]:
    """The paths at which a container has the machine's files, and not the image's."""
    return (*table.writable, *table.named_shown)


def _ask(
    engine: str, client: Sequence[str], *words: str, patience: int = _PATIENCE
) -> subprocess.CompletedProcess[str]:
    try:
        return run_helper([*client, *words], patience)
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{engine} did not answer in {patience} s: restart it") from None
    except OSError as error:
        raise SandboxError(f"cannot start {engine}: {error.strerror}") from None


def _layout(table: PathTable) -> Layout:
    """The table's layout, for the machine's files that the container has."""
    roots = shared(table)
    layout = {
        path: access
        for path, access in present_layout(table).items()
        if access is not Access.PRIVATE and within_any(path, roots)
    }
    for path in sorted(filter(os.path.exists, roots)):
        if not within_any(path, [each for each in layout if layout[each] is not Access.HIDDEN]):
            layout[path] = Access.READ
    if clash := [path for path in layout if path in ("/", *PRIVATE) or within(path, _OWN)]:
        raise SandboxError(f"a container cannot have the machine's {quote(clash[0])}")
    return dict(sorted(layout.items()))


def _temporary(table: PathTable, empty_anchors: list[str]) -> Iterator[str]:
    if not table.lookup("/tmp").source:
        yield "--tmpfs=/tmp:rw,exec,nosuid,nodev,mode=1777"
    for entry in table.select(Effect.PRIVATE, origin=Origin.TEMPORARY):
        yield _mount(entry.source, entry.path, writable=True)
    for path in empty_anchors:
        own = f"{table.lookup(os.path.dirname(path)).source}/{os.path.basename(path)}"
        yield _mount(own, path, writable=False) if os.path.isfile(own) else _tmpfs(path)


def _tmpfs(target: str) -> str:
    return _as_option(["type=tmpfs", f"target={target}", "tmpfs-mode=1777"], target)


def _mounts(table: PathTable, layout: Layout, scratch: str) -> Iterator[str]:
    for number, (path, access) in enumerate(layout.items()):
        source = path
        if access is Access.HIDDEN:
            # Not a tmpfs, into which Podman would copy what it covers.
            source = f"{scratch}/empty-{number}"
            inside = [each for each in layout if within(each, path)]
            for inner in inside:
                point = source + inner.removeprefix(path)
                os.makedirs(point if os.path.isdir(inner) else os.path.dirname(point), 0o700, True)
                if not os.path.isdir(inner):
                    with open(point, "wb") as blank:
                        blank.write(table.texts.get(inner, bytes(FILE_STUB_SIZE)))
            if path not in table.texts:
                closed = 0 if os.path.isdir(path) else FILE_STUB_MODE
                os.chmod(source, PASSAGE_MODE if inside[1:] else closed)
        yield _mount(source, path, writable=access is Access.WRITE)


def _mount(source: str, target: str, *, writable: bool) -> str:
    fields = ["type=bind", f"source={source}", f"target={target}"] + ["readonly"] * (not writable)
    return _as_option(fields, target)


def _as_option(fields: list[str], target: str) -> str:
    """Both engines read this as a line of CSV, so a comma, colon or quote may be in a path."""
    if not target.isprintable() or target != target.strip():
        raise SandboxError(
            f"a container cannot mount {quote(target)}, as its name is not printable text or ends "
            "in a space: rename it, or choose another sandbox"
        )
    return "--mount=" + ",".join('"' + field.replace('"', '""') + '"' for field in fields)
