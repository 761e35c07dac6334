"""TLS on both sides of an opened host. Each function may block, and any thread may call it.

`ssl.create_default_context` is not used. It would write the keys of connections that carry real
credentials to SSLKEYLOGFILE, and from Python 3.13 it refuses many a company's authority.
"""

from __future__ import annotations

import os
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from .certificates import roots, store, upstream

_BACKDATED = 7 * store.DAY
_LIFETIME = 30 * store.DAY
# A client opens many connections at once, and one context is to serve them all.
_serving, _checking = threading.Lock(), threading.Lock()


def server_context(names: tuple[str, ...]) -> ssl.SSLContext:
    """For answering a sandbox as the server with these names or addresses."""
    with _serving:
        return _server_context(names, int(time.time()) // store.DAY * store.DAY)


@lru_cache(maxsize=512)
def _server_context(names: tuple[str, ...], today: int) -> ssl.SSLContext:
    from .certificates.issuing import new_leaf

    context = _context(ssl.PROTOCOL_TLS_SERVER)
    leaf = new_leaf(*store.authority(), names, today - _BACKDATED, today + _LIFETIME)
    with _in_memory(leaf) as path:
        context.load_cert_chain(path)
    return context


def upstream_context(authorities: tuple[str, ...] = ()) -> ssl.SSLContext:
    """For checking a real server by the machine's roots, the user's, and the files `authorities`.

    No file counts that a sandbox can write. `upstream.passed_over` lists those.
    """
    built_in = ssl.get_default_verify_paths()
    system = (*roots.SYSTEM_BUNDLES, built_in.openssl_cafile, built_in.openssl_capath)
    paths = [roots.SYSTEM_FOLDER, *filter(os.path.isabs, system), *upstream.named(authorities)]
    real = dict.fromkeys(map(os.path.realpath, upstream.out_of_reach(paths)))
    with _checking:
        return _upstream_context(tuple((path, _changed_at(path)) for path in real))


@lru_cache(maxsize=32)
def _upstream_context(sources: tuple[tuple[str, int], ...]) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    # As in curl and Go, an intermediate authority that the user names is enough.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    found: list[bytes] = []
    on_demand: set[bytes] = set()
    for path, _ in sources:
        files = roots.files_at(path)
        if path == os.path.realpath(roots.SYSTEM_FOLDER):
            # OpenSSL 3.0 parses certificates slowly, and takes from a folder only what it needs.
            context.load_verify_locations(capath=path)
            on_demand.update(roots.certificates(map(roots.read, files)))
        else:
            found += map(roots.read, upstream.out_of_reach(files))
    for certificate in roots.certificates(found):
        if certificate not in on_demand:
            # One at a time, so that a damaged one costs no other.
            with suppress(ssl.SSLError), _in_memory(certificate) as file:
                context.load_verify_locations(file)
    return context


def _context(protocol: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    return context


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


@contextmanager
def _in_memory(text: bytes) -> Iterator[str]:
    """A path for `ssl`, which reads keys only from files. No disk and no sandbox has it."""
    with open(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(text)
        yield f"/proc/self/fd/{file.fileno()}"
