"""Where a tool sends a token if no setting says. Only the installed tool knows that."""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress

from ...base import atomic, locations
from ...base.outside import search_path
from ...errors import BrokerError
from .address import Address, web_address
from .search import Search


def default_address(search: Search, tool: str) -> list[Address]:
    """The tool is asked once for each installation of it, and its answer is kept."""
    folders = search.around.writable()
    if (program := shutil.which(tool, path=search_path(folders))) is None:
        return []
    file = locations.state_dir() / f"default-registry-{tool}.json"
    try:
        status = os.stat(program)
        stamp = [os.path.realpath(program), status.st_size, status.st_mtime_ns]
        with suppress(OSError, ValueError, TypeError):
            known, url = json.loads(file.read_bytes())
            if known == stamp:
                return list(filter(None, [web_address(url)]))
        from ...starter.registries import built_in_address
        from ..values import out_of_reach

        argv, env = out_of_reach([program], search.env, folders)
        url = built_in_address(tool, argv[0], env)
        atomic.write(file, json.dumps([stamp, url]).encode())
    except (OSError, BrokerError):
        return []
    return list(filter(None, [web_address(url)]))
