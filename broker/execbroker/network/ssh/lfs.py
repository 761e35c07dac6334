"""Git LFS on an SSH remote. Its files go over HTTPS, where each request is judged, and the token
that the server gives for that stays in the broker."""

from __future__ import annotations

import re
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from ...base.ending import Ending
from ...base.hostnames import canonical, join_port
from ...base.ssh_command import RECEIVE_PACK
from ...base.tasks import race
from ...credentials.login import Login
from ...credentials.placeholders import placeholder_for
from ...errors import BrokerError
from ...escalation.context import WatchHalts
from ...keeper.job import Job
from ...traffic import USUAL_PORTS, ForgeLogin, HostRequest
from .git import GitOverSsh
from .streams import CallersPipe, Output, is_pipe

_NAME = "git-lfs"
_NOT_FOUND = 127  # This is the status from a server that lacks the command.
_ONLY_HTTPS = "Git LFS's files go only over HTTPS, so git-lfs-transfer cannot be used: set lfs.url"
_MOST_HEADERS = 8
_HEADER = r"[A-Za-z][A-Za-z0-9-]*"
_VALUE = r"((?!(?i:basic) )[A-Za-z]+ )?([!-~][ -~]*)"
_ADDRESS = r"https?://[^/@?#\s]+(?:/[^?#\s]*)?"


class _Answer(msgspec.Struct, omit_defaults=True):
    """What git-lfs-authenticate prints. Any other field is dropped."""

    href: str | None = None
    header: dict[str, str] | None = None
    expires_in: int | None = None
    expires_at: str | None = None


class LfsTransfer(GitOverSsh):
    """Files would pass through this service unseen. When it fails, Git LFS turns to HTTPS."""

    async def _prepare(self) -> None:
        raise BrokerError(_ONLY_HTTPS)

    async def _report(self, problem: str, fds: dict[int, int]) -> None:
        if not is_pipe(fds.get(1)):  # Git LFS expects this failure of most servers.
            self._notify(problem)

    def _failure(self, cause: str) -> Ending:
        return Ending(_NOT_FOUND)


class LfsLogin(GitOverSsh):
    _to_git: CallersPipe
    _printed: Output

    def _step(self, request: HostRequest) -> HostRequest:
        """It is a part of a fetch, or of the start of a push."""
        method = RECEIVE_PACK if self._service.operation == "upload" else "git-upload-pack"
        return replace(request, method=method)

    async def _report(self, problem: str, fds: dict[int, int]) -> None:
        """Git LFS shows only what ssh has on stderr."""
        self._notify(problem)

    def _streams(self, callers: dict[int, int], until_started: ExitStack) -> dict[int, int]:
        if not is_pipe(callers.get(1)):
            raise BrokerError("its output must be a pipe, as it is when Git LFS starts it")
        self._to_git, self._printed = CallersPipe(callers[1], self._open), Output(self._open)
        return callers | {1: self._printed.fileno()}

    async def _stand_in(self, job: Job, watch_halts: WatchHalts | None) -> Ending:
        relay = partial(self._relay, job, watch_halts)
        return await race(partial(self._pass_on, job), self._printed.collect, relay)

    async def _pass_on(self, job: Job) -> Ending:
        ending = await self._finish(job)
        if not ending.status:
            answer, logins = without_tokens(self._printed.taken(), self._verdict.rule)
            self._context.keyring.add_logins(logins)
            await self._to_git.write(answer)
        elif ending.status == _NOT_FOUND:
            self._caller.notify(_ONLY_HTTPS)
        return ending


def without_tokens(printed: bytes, source: str | None) -> tuple[bytes, list[Login]]:
    """The server's answer with a placeholder in each header, and the logins behind those."""
    try:
        answer = msgspec.json.decode(printed, type=_Answer)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise BrokerError("the server's answer is not in the form that Git LFS defines") from None
    href, headers = answer.href or "", answer.header or {}
    if (href or headers) and not re.fullmatch(_ADDRESS, href):
        raise BrokerError("the server names no address for its token, or has a secret in that")
    logins, shown = [], {}
    for name, value in headers.items():
        found = re.fullmatch(_VALUE, value)
        if not found or not re.fullmatch(_HEADER, name) or len(headers) > _MOST_HEADERS:
            raise BrokerError("the server's answer has headers that cannot be sent")
        url = urlsplit(href)
        server = join_port(canonical(url.hostname or ""), url.port or USUAL_PORTS[url.scheme])
        login = Login(
            credential=ForgeLogin(_NAME, (server,), header=name, ask=True, source=source),
            placeholder=placeholder_for(found[2]),
            value=found[2],
            # Some forges keep the files beside this path, and give the same token for them.
            prefix=url.path.rstrip("/").removesuffix("/info/lfs") or "/",
            plain_http=url.scheme == "http",
        )
        logins.append(login)
        shown[name] = (found[1] or "") + login.placeholder
    return msgspec.json.encode(replace(answer, header=shown)), logins
