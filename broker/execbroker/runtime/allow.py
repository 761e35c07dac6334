"""A session's end of `execbroker allow`: check, record, open, and say what was opened."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..approval.presence import note_answer
from ..audit.writer import user_name
from ..base.hostnames import port_list
from ..base.text import quote
from ..errors import BrokerError
from ..filestops.remedies import path_setting
from ..policy.session_hosts import as_written
from .folders import open_folder
from .owner import Owner


async def handle(owner: Owner, what: str, target: str) -> list[str]:
    """`what` is "read", "write", "host" or "expose". Returns the lines to show the user."""
    owner.workers.require_open()
    await owner.places.prepare()  # This finds the logins, which decide how far a host opens.
    if what == "host":
        return await _host(owner, target)
    note_answer()  # The user is back, so questions may wait again.
    if what == "expose":
        return await _ports(owner, target)
    if what in ("read", "write"):
        return await _path(owner, what, target)
    raise BrokerError(f"this session cannot open a {quote(what)}")


@contextmanager
def _recorded(owner: Owner, kind: str, target: str, **more: object) -> Iterator[None]:
    """The block runs only once its record is written. If it fails, a second record says so."""
    fields = {"kind": kind, "target": target, "user": user_name(), **more}
    owner.log.write("allow", fields)
    try:
        yield
    except BrokerError as error:
        owner.recorder.note("allow", **fields, failure=str(error))
        raise


def _lasting(remedy: str) -> str:
    return f"This lasts until the session ends. To keep it, {remedy}"


async def _host(owner: Owner, entry: str) -> list[str]:
    opening = owner.openings().host(entry)
    with _recorded(owner, "host", entry, reads_only=opening.reads_only):
        owner.setup.policy.add_host(opening.rule)
    await owner.network.follow_rules()
    await owner.asking().host_allowed(opening.covers)
    owner.requests.hosts_changed()
    if opening.reads_only:
        said = [
            f"Commands may now download from {entry}, without a login.",
            "Rules or a login limit that host, so uploads and logins are judged as before.",
        ]
    else:
        said = [f"Commands may now connect to {entry}, and send it anything that they can read."]
    keep = f"add this to your rules: {as_written(opening.rule)}"
    return [*said, *opening.remaining(), _lasting(keep)]


async def _ports(owner: Owner, named: str) -> list[str]:
    ports = port_list([named])
    owner.openings().require_ports(ports)
    with _recorded(owner, "expose", named):
        await owner.network.expose(ports)
    if len(ports) == 1:
        url = owner.network.open_ports().get(ports[0])
        where = f"at {url}" if url else "but no command listens on it yet."
        said, value = f"Port {named} is now exposed, {where}", named
    else:
        said, value = f"Ports {named} are now exposed, at localhost.", f'"{named}"'
    is_set = owner.setup.settings.network.expose
    setting = f"add {value} to expose" if is_set else f"set expose = [{value}]"
    return [said, _lasting(f"{setting} under [network] in config.toml.")]


async def _path(owner: Owner, access: str, path: str) -> list[str]:
    write = access == "write"
    if cause := owner.places.cannot_open(path, write):
        raise BrokerError(cause)
    with _recorded(owner, access, path):
        is_new = await open_folder(owner, path, write=write)
    if not is_new:
        return [f"Commands may already {access} {quote(path)}."]
    setting = path_setting(access, path, owner.setup.settings.paths)
    keep = f"{'' if setting.startswith('add ') else 'set '}{setting} in config.toml."
    return [f"Commands may now {access} {quote(path)}.", _lasting(keep)]
