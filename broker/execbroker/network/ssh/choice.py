"""Which kind of escalation an ssh gets, under a rule with `ssh_use`."""

from __future__ import annotations

from ...base.ssh_command import LFS_AUTHENTICATE, LFS_TRANSFER, RECEIVE_PACK, SshCommand
from ...decision.routing import Ruling
from ...escalation.context import Context
from ...keeper.tree import Tree
from ...wire.line import Line
from ..caller import Requests
from .client import Ssh
from .git import GitOverSsh
from .lfs import LfsLogin, LfsTransfer
from .push import PushOverSsh

_BY_SERVICE: dict[str, type[GitOverSsh]] = {
    RECEIVE_PACK: PushOverSsh,
    LFS_AUTHENTICATE: LfsLogin,
    LFS_TRANSFER: LfsTransfer,
}


def escalation_of(
    context: Context, wrapper: Line, ruling: Ruling, tree: Tree, requests: Requests
) -> Ssh:
    service = SshCommand.read(ruling.request.argv[1:]).service
    if service is None:
        return Ssh(context, wrapper, ruling, tree)
    return _BY_SERVICE.get(service.name, GitOverSsh)(context, wrapper, ruling, tree, requests)
