"""What is fixed for all the sessions of one server, or of one run of the command line."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from .base import locations
from .base.application_call import Carry
from .base.hostnames import port_list
from .base.paths import within_any
from .base.ptrace_probe import choose_gate
from .base.text import quote, say
from .errors import BrokerError, SandboxError, SettingsError
from .executor import CommandExecutor
from .model import Gate, Grant, Surface, as_tuple
from .policy.layers.administrator import Administrator, settings_for
from .policy.layers.project import Project
from .policy.source import AnyPolicy, ConnectPolicy, PolicySource
from .sandbox import Backend, Profile, Scratch, Workspace, default_profile, find_workspace
from .sandbox.backends.choose import backend_named, choose_backend
from .sandbox.backends.unmanaged import ApplicationSandbox
from .sandbox.build import fit_to_backend
from .sandbox.entries import Effect, Entry, Origin
from .sandbox.patterns import matching, with_readable, with_writable
from .sandbox.session_writable import SessionWritable
from .settings import GATES, SANDBOXES, GateName, PathSettings, SandboxName, Settings
from .traffic import Credential

if TYPE_CHECKING:
    from .question import Approver


class AgentSetup(Struct, frozen=True, kw_only=True):
    """What a whole agent changes in its session."""

    name: str
    files: tuple[str, ...]
    """Its profile, which must stay as it is."""
    grant: Grant
    """The files that it reads and its secrets are the agent's alone, whatever they look like."""
    entries: tuple[Entry, ...]
    """What its commands see of its files."""
    programs: tuple[str, ...]
    """The agent itself, and the hooks and servers that its settings name."""
    never_ask: tuple[str, ...]
    """Hosts that the agent can do without, and so is refused where a rule would ask."""
    git_caches: tuple[str, ...] = ()
    """Protected files in the git folder that it can do without, so its changes are dropped."""
    keys: tuple[tuple[Credential, str], ...] = ()
    """Its API keys, each with the placeholder that the agent alone has, and alone can spend."""


class Setup(Struct, frozen=True, kw_only=True):
    """Made by `Configured`. `EscalateServer` describes the fields that it shares with this."""

    policy: PolicySource
    workspace: Workspace
    audit: str | None
    gate: Gate
    sandbox: str
    executor: CommandExecutor
    notify: Callable[[str], None]
    surface: Surface
    settings: Settings
    approver: Approver | None
    heartbeat: Callable[[], object] | None
    carry: Carry | None
    sockets: tuple[str, ...]
    expose: tuple[int, ...]
    """The ports of the settings, and those of the flag or argument."""
    requires_network: bool
    """Whether a flag or argument gave hosts or ports. Then the backend must enforce them."""
    watch_rules: bool
    agent: AgentSetup | None = None
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    """The paths of the flags or arguments, made absolute."""
    isolated: bool = False
    one_call: bool = False
    """Whether the session is for a single call, which can leave files for the next only in the
    workspace. Such sessions may share one even if they are isolated."""
    labels: Mapping[str, str] = {}
    credentials: tuple[Credential, ...] = ()
    """The application's. Each takes the place of the rules' credentials of the same name."""

    @property
    def builtin_backend(self) -> type[Backend]:
        """The one that `sandbox` names."""
        return backend_named(self.sandbox)

    @property
    def backend(self) -> type[Backend]:
        """The one that profiles must suit, which is the application's if it may bring one."""
        builtin, method = self.builtin_backend, self.executor.sandbox_argv
        brings_one = getattr(method, "__func__", None) is not CommandExecutor.sandbox_argv
        return ApplicationSandbox if brings_one and not builtin.has_image else builtin

    @property
    def confines(self) -> bool:
        """Whether commands are sure to be in a sandbox."""
        return self.builtin_backend.confines

    @property
    def approvals_off(self) -> bool:
        return self.settings.approvals.mode == "off"

    @property
    def administrator(self) -> Administrator:
        layer = self.policy.layers["administrator"]
        assert isinstance(layer, Administrator)
        return layer

    def require_own_shell_allowed(self) -> None:
        """An application that spawns the shell itself has the shell gate and its own sandbox."""
        if self.administrator.binds or self.administrator.limits:
            raise BrokerError(
                "a shell that the application spawns itself is refused: it could get round the "
                f"administrator (see {locations.ADMINISTRATOR})"
            )

    def isolates(self, asked: bool | None = None) -> bool:
        """Whether a session is isolated, given what its caller has asked for, if anything."""
        if asked is False:
            _require_free_to_share(self.administrator)
        chosen = self.settings.isolate if asked is None else asked
        if chosen is None:
            return self.surface == "gateway" and self.backend.mounts and self.agent is None
        return chosen

    def with_credentials(self, given: Iterable[Credential] | None) -> Setup:
        """A copy that has these of the application's too, in place of any of the same name."""
        if given is None or given == ():
            return self
        from .policy.given_credentials import checked

        both = (*self.credentials, *checked(given, self.administrator))
        return replace(self, credentials=tuple({each.name: each for each in both}.values()))

    def for_session(self, workspace: str | None = None, isolate: bool = False) -> Setup:
        """A copy whose rules change only when that session reloads them.

        With an argument this can be slow, since it loads the project's rules.
        """
        setup = replace(self, policy=self.policy.for_session())
        if workspace is None and not isolate:
            return setup
        found = find_workspace(self.workspace.root if workspace is None else workspace)
        if not isolate:  # A further writable folder would be common ground.
            found = with_writable(found, self.settings.paths.write, self.write, self.notify)
        found = with_readable(found, self.settings.paths.read, self.read, self.notify)
        require_open(self.administrator, found, self.sockets)
        if self.approver is not None:
            from .approval.program import ProgramApprover, require_out_of_reach

            if isinstance(self.approver, ProgramApprover):
                require_out_of_reach(self.approver, found.folders)
        policy = setup.policy.with_layer(project := Project(found.root))
        told = setup.policy.ignored_credentials
        for notice in project.notices + [n for n in policy.ignored_credentials if n not in told]:
            self.notify(notice)
        setup = replace(setup, policy=policy, workspace=found)
        return _isolated(setup) if isolate else setup

    def choose_backend(self) -> Backend:
        return choose_backend(self.sandbox, self.workspace, self.settings)

    def profile(
        self, tmpdir: str, logs: Iterable[os.PathLike[str]] = (), programs: Sequence[str] = ()
    ) -> Profile:
        """`logs` and `programs` are the session's own, which no sandbox may change."""
        rules, projects = list(self.policy.files), self.policy.layers["project"].protected
        for path in projects:
            rules.remove(path)
        fixed = self.administrator.settings
        profile = default_profile(
            self.workspace,
            tmpdir=tmpdir,
            protect=[
                *rules,
                *self.settings.files,
                *logs,
                *(self.agent.files if self.agent else ()),
            ],
            programs=programs,
            project_rules=projects,
            reloaded=lambda: self.policy.gained,
            paths=self.settings.paths,
            administrators=PathSettings(
                protect=fixed.get("paths.protect", ()), hide=fixed.get("paths.hide", ())
            ),
            isolated=self.isolated,
        )
        sockets = (Entry(path, Effect.SOCKET, Origin.SETTINGS) for path in self.sockets)
        return profile.changed([*sockets, *(self.agent.entries if self.agent else ())])

    def fit(self, profile: Profile, scratch: Scratch) -> Profile:
        grants, programs = self.policy.grants, [*self.policy.escalated_names]
        programs += self.agent.programs if self.agent else ()
        stops = self.gate == "trace"
        return fit_to_backend(profile, self.backend, scratch.path, grants, programs, stops)

    def session_writable(self) -> SessionWritable:
        return SessionWritable(self.workspace, self.policy.grants)


class Configured:
    """The constructor of `EscalateServer`, which describes the arguments. It checks them, and warns
    about risky ones. It is here so that the command line can use it without loading the server."""

    def __init__(
        self,
        policy: AnyPolicy | None = None,
        *,
        approver: Approver | None = None,
        approval_timeout: float | None = None,
        heartbeat: Callable[[], object] | None = None,
        carry: Carry | None = None,
        workspace: str | os.PathLike[str] | None = None,
        audit: str | os.PathLike[str] | None = None,
        sockets: Iterable[str | os.PathLike[str]] = (),
        read: Iterable[str | os.PathLike[str]] = (),
        write: Iterable[str | os.PathLike[str]] = (),
        connect_policy: ConnectPolicy | None = None,
        allow_hosts: Iterable[str] = (),
        credentials: Iterable[Credential] = (),
        expose: Iterable[int | str] = (),
        settings: Settings | None = None,
        surface: Surface = "cli",
        gate: GateName | None = None,
        sandbox: SandboxName | None = None,
        isolate: bool | None = None,
        executor: CommandExecutor | None = None,
        watch_rules: bool = False,
        on_notice: Callable[[str], None] = say,
    ) -> None:
        if not isinstance(settings, Settings | None):
            raise BrokerError("settings must be a Settings: load a file with Settings.load")
        settings = _for_surface(settings or Settings(), surface)
        administrator = Administrator.load(surface)
        settings = _under(administrator.settings, settings)
        if isolate is not None:
            if not isolate:
                _require_free_to_share(administrator)
            settings = replace(settings, isolate=bool(isolate))
        flags: dict[str, Any] = {
            "gate": gate,
            "sandbox": sandbox,
            "approvals.timeout": approval_timeout,
        }
        gate, sandbox = gate or settings.gate, sandbox or settings.sandbox
        for what, name, names in (("gate", gate, GATES), ("sandbox", sandbox, SANDBOXES)):
            if name not in names:
                raise BrokerError(f"unknown {what} {name!r}: choose from {', '.join(names)}")
        kind = backend_named(sandbox)
        if kind.has_image:
            require_image(settings, surface)
        if policy is not None and not callable(policy):
            raise BrokerError("a policy must be callable: load a rules file with Policy.load")
        hooks = {"approver": approver, "heartbeat": heartbeat, "carry": carry}
        for what, hook in (*hooks.items(), ("connect_policy", connect_policy)):
            if hook is not None and not callable(hook):
                raise BrokerError(f"{what} must be callable, not {type(hook).__name__}")
        if approval_timeout is not None:
            settings = _with_approval_timeout(settings, approval_timeout)
        hosts, ports = _host_list(allow_hosts), _port_list(expose)
        found = find_workspace(workspace)
        flags["paths.write"] = written = _path_list("write", write)
        flags["paths.read"] = opened = _path_list("read", read)
        found = with_writable(found, settings.paths.write, written, on_notice)
        found = with_readable(found, settings.paths.read, opened, on_notice)
        project, socket_paths = Project(found.root), _socket_paths(sockets)
        source = PolicySource(
            policy,
            connect=connect_policy,
            allow_hosts=hosts,
            codex_rules=settings.network.codex_rules,
            others=(administrator, project),
        )
        flags["network.expose"] = ports
        if administrator.settings.get("approvals.approve_with"):
            from .question import is_person

            if is_person(approver):
                approver = None
        chosen_gate, given_approver = choose_gate(gate, kind.confines), approver

        def require_allowed(administrator: Administrator) -> None:
            from .policy.layers.allowed_setup import Choices, is_own_folder

            Choices(
                settings=replace(settings, gate=chosen_gate, sandbox=sandbox),
                flags=flags,
                allow_hosts=hosts,
                sockets=tuple(path for path in socket_paths if not is_own_folder(path)),
                approver=given_approver,
                executor=executor,
                confines=kind.confines,
                mounts=kind.mounts,
            ).require_allowed(administrator)

        source.require_allowed = require_allowed
        if not administrator.is_empty:
            require_allowed(administrator)
            require_open(administrator, found, socket_paths)
        for notice in project.notices + source.ignored_credentials:
            on_notice(notice)
        if approver is None and settings.approvals.approve_with:
            approver = program_approver(settings.approvals.approve_with, source, found)
        setup = Setup(
            policy=source,
            workspace=found,
            audit=None if audit is None else os.path.join(os.getcwd(), audit),
            gate=chosen_gate,
            sandbox=sandbox,
            executor=executor or CommandExecutor(),
            notify=on_notice,
            surface=surface,
            settings=settings,
            approver=approver,
            heartbeat=heartbeat,
            carry=carry,
            sockets=socket_paths,
            expose=tuple(sorted(_port_list([*settings.network.expose, *ports]))),
            requires_network=bool(hosts or ports),
            watch_rules=bool(watch_rules),
            read=opened,
            write=written,
        )
        self._setup = setup.with_credentials(credentials)
        if setup.requires_network and kind.no_network:
            raise SandboxError(kind.cannot_enforce_hosts())
        self._occupant: dict[str, Mapping[str, str]] = {}
        """Under the workspace's path, the labels of the chat that has had it."""
        _warn(setup)


def make_setup(policy: AnyPolicy | None = None, **options: Any) -> Setup:
    """The setup that `EscalateServer` would have with these arguments."""
    return Configured(policy, **options)._setup  # noqa: SLF001


def _isolated(setup: Setup) -> Setup:
    from .sandbox.isolation import require_isolable

    setup = replace(setup, isolated=True, expose=())
    if setup.agent:
        raise SandboxError("a whole agent cannot be isolated, as its sessions share its own files")
    if not setup.backend.mounts:
        is_builtin = setup.backend is setup.builtin_backend
        what = f'sandbox "{setup.sandbox}"' if is_builtin else "an executor's own sandbox"
        raise SandboxError(f'{what} cannot isolate a session: use "bwrap" or "container"')
    require_isolable(setup.workspace, setup.sockets, setup.audit)
    setup.policy.isolated = True
    return setup


def _require_free_to_share(administrator: Administrator) -> None:
    if administrator.settings.get("isolate"):
        where = locations.ADMINISTRATOR
        raise BrokerError(f"isolate=False is refused: the administrator has set it (see {where})")


def settings_in_force(settings: Settings, surface: str) -> Settings:
    """What `make_setup` will make of these settings, once the administrator's have won."""
    return _under(settings_for(surface), _for_surface(settings, surface))


def require_open(
    administrator: Administrator, workspace: Workspace, sockets: tuple[str, ...]
) -> None:
    """The nearest entry of a profile decides, so a path inside a closed one would open it."""
    writable = workspace.folders
    shown = (*writable, *workspace.read, *sockets)
    for key, paths in (("paths.hide", shown), ("paths.protect", writable)):
        closed = [*map(os.path.realpath, matching(administrator.settings.get(key, ()), workspace))]
        for path in paths:
            if within_any(path, closed):
                raise BrokerError(f"{quote(path)} is refused: it is in the administrator's {key}")


def _for_surface(settings: Settings, surface: str) -> Settings:
    settings = settings.for_surface(surface)
    if settings.user_rules != "full":
        where = f"{locations.ADMINISTRATOR}/config.toml"
        raise SettingsError(f"user_rules is the administrator's key, and belongs in {where}")
    return settings


def _under(fixed: Mapping[str, Any], settings: Settings) -> Settings:
    if not fixed:
        return settings
    from .policy.layers.allowed_setup import settings_under

    return settings_under(fixed, settings)


def _warn(setup: Setup) -> None:
    if setup.surface == "gateway" and not setup.confines:
        setup.notify(
            "this gateway has no isolation: whoever can message it can reach your files and "
            'network. Set sandbox = "container" or "bwrap" under [surface.gateway].'
        )
    elif setup.surface == "gateway" and setup.settings.isolate is None:
        if not setup.backend.mounts:
            setup.notify(
                "this gateway's sandbox cannot keep chats apart: use bubblewrap or a container, or"
                " accept that with isolate = false"
            )
        elif setup.workspace.extra or setup.expose:
            setup.notify(
                "a gateway's sessions are isolated, so they get no further writable folder and no"
                " exposed port: if every sender is you, set isolate = false"
            )
    if setup.approvals_off:
        setup.notify('approvals.mode is "off": what a rule would ask about runs unasked')
    elif setup.surface == "gateway" and setup.approver is None and setup.policy.asks:
        setup.notify("some rules ask, but this gateway has no approver: they will deny")


def program_approver(name: str, policy: PolicySource, workspace: Workspace) -> Approver:
    """Refuses a program that the sandbox, or a command with a rule's grant, could change."""
    from .approval.program import ProgramApprover, require_out_of_reach

    program = ProgramApprover(name)
    folders = SessionWritable(workspace, policy.grants).folders
    require_out_of_reach(program, (*folders, os.path.realpath(locations.cache_dir())))
    return program


def _with_approval_timeout(settings: Settings, seconds: float) -> Settings:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise BrokerError(f"an approval timeout must be more than 0 seconds, not {seconds!r}")
    approvals = replace(settings.approvals, timeout=seconds)
    return replace(settings, approvals=approvals)


def _host_list(given: Iterable[str]) -> tuple[str, ...]:
    hosts = as_tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(host, str) for host in hosts):
        raise BrokerError('allow_hosts takes strings, such as ["index.example", "localhost:5432"]')
    return tuple(hosts)


def _port_list(given: Iterable[int | str]) -> tuple[int, ...]:
    try:
        return port_list(as_tuple(given) if isinstance(given, Iterable) else (given,))
    except ValueError as error:
        raise BrokerError(f"cannot expose a port: {error}") from None


def _path_list(name: str, given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    paths = as_tuple(given) if isinstance(given, Iterable | os.PathLike) else (given,)
    if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in paths):
        raise BrokerError(f'{name} takes paths, such as ["../shared"]')
    return tuple(os.path.join(os.getcwd(), os.path.expanduser(path)) for path in paths)


def _socket_paths(given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    paths = [given] if isinstance(given, str | os.PathLike) else list(given)
    for path in paths:
        if not os.path.exists(path):
            raise BrokerError(f"sockets names {os.fspath(path)!r}, which does not exist")
    return tuple(os.path.realpath(path) for path in paths)


def require_image(settings: Settings, surface: str) -> None:
    if not settings.image:
        raise SettingsError(
            'the container sandbox needs an image: put one, such as image = "python:3.12", '
            f"at the top of config.toml or under [surface.{surface}]"
        )
