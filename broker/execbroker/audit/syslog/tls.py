"""TLS to a syslog collector (RFC 5425). Every failure is an `OSError`."""

from __future__ import annotations

import errno
import os
import select
import signal
import ssl
import time
from contextlib import suppress

from ...settings import AuditSettings
from .collector import Collector, Destination, host_and_port

_VERDICT = 0.1  # seconds that a collector gets to refuse us, beyond the time of the handshake


def _context(settings: AuditSettings) -> ssl.SSLContext:
    ca, cert, key = map(os.path.expanduser, (settings.tls_ca, settings.tls_cert, settings.tls_key))
    name = "tls_ca"
    try:
        context = ssl.create_default_context(cafile=ca or None)
        if cert:
            name = "tls_cert or audit.tls_key"
            # With no password, OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(cert, key or None, password="")
    except OSError as error:
        raise OSError(errno.EINVAL, f"cannot load audit.{name}: {error.strerror}") from error
    return context


class TlsCollector(Collector):
    _socket: ssl.SSLSocket

    def _open(self, to: Destination) -> ssl.SSLSocket:
        """Connect, and check that the collector's certificate is trusted and names its host."""
        host, _ = host_and_port(to.address)
        # OpenSSL writes without MSG_NOSIGNAL. The mask is that of the forwarding thread alone.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with super()._open(to) as plain:
            context, began = _context(to.tls), time.monotonic()
            try:
                secured = context.wrap_socket(plain, server_hostname=host)
            except UnicodeError as error:
                raise OSError(errno.EINVAL, f"{host} is not a host name") from error
        # In TLS 1.3 a collector refuses a client only after the handshake, and records that were
        # sent meanwhile would count as delivered. One that accepts usually sends a ticket at once.
        poll = select.poll()
        poll.register(secured, select.POLLIN)
        poll.poll((time.monotonic() - began + _VERDICT) * 1000)
        return secured

    def check(self) -> None:
        """Raise if the collector has refused us, or has hung up.

        This also reads its session tickets. Closing a socket with unread data resets the
        connection, and the last records could be lost.
        """
        timeout = self._socket.gettimeout()
        self._socket.setblocking(False)
        try:
            with suppress(ssl.SSLWantReadError):
                if not self._socket.recv(4096):
                    raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        finally:
            self._socket.settimeout(timeout)
        super().check()

    def close(self) -> None:
        """Send `close_notify`, without which a collector logs an error. No reply is awaited."""
        with suppress(OSError):
            self._socket.setblocking(False)
            self._socket.unwrap()
        super().close()
