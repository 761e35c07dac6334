"""Where a machine and its user keep the certificates of authorities, and how to read them."""

from __future__ import annotations

import binascii
import os
import re
import stat
from collections.abc import Iterable, Mapping

SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Alpine, Arch and NixOS
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",  # openSUSE
    "/etc/ssl/cert.pem",
)
SYSTEM_FOLDER = "/etc/ssl/certs"

FILE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "DENO_CERT", "CURL_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "PIP_CERT", "CARGO_HTTP_CAINFO", "npm_config_cafile", "NPM_CONFIG_CAFILE"),
    *("YARN_HTTPS_CA_FILE_PATH", "CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY", "BUNDLE_SSL_CA_CERT"),
    *("AWS_CA_BUNDLE", "NIX_SSL_CERT_FILE", "HTTPLIB2_CA_CERTS", "HEX_CACERTS_PATH"),
    *("COMPOSER_CAFILE", "PERL_LWP_SSL_CA_FILE", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE"),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
_FOLDER_VARIABLES = ("SSL_CERT_DIR", "GIT_SSL_CAPATH")

_LARGEST = 8 << 20  # bytes; a bundle of every public authority has a quarter of a megabyte
_BLOCK = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([^-]*)-----END \1-----")
_is_hashed = re.compile(r"[0-9a-f]{8}\.\d+").fullmatch


def named_by(variables: Mapping[str, str]) -> list[str]:
    """The files and folders of authorities that these variables name."""
    named = [variables.get(name, "") for name in FILE_VARIABLES]
    named += (path for name in _FOLDER_VARIABLES for path in variables.get(name, "").split(":"))
    return [os.path.abspath(path) for path in dict.fromkeys(named) if os.path.exists(path)]


def files_at(path: str) -> list[str]:
    """The file at `path`, or those that OpenSSL would find in that folder."""
    try:
        return [f"{path}/{name}" for name in sorted(os.listdir(path)) if _is_hashed(name)]
    except (OSError, ValueError):
        return [path]


def read(path: str) -> bytes:
    """What a regular file of a sane size holds. Anything else counts as empty."""
    try:
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size <= _LARGEST:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(status.st_size) or b""
    except (OSError, ValueError):
        pass
    return b""


def certificates(texts: Iterable[bytes]) -> list[bytes]:
    """Each certificate in these PEM texts, once. Keys and all else are left behind."""
    found = (block for text in texts for block in _BLOCK.findall(text))
    return [
        b"-----BEGIN %s-----\n%s\n-----END %s-----\n" % (kind, body, kind)
        for kind, body in dict.fromkeys((k, b.replace(b"\r", b"").strip()) for k, b in found)
    ]


def is_whole(certificate: bytes) -> bool:
    """Whether it is as long as it says. OpenSSL refuses a whole bundle for one that is not."""
    try:
        der = binascii.a2b_base64(certificate.split(b"-----")[2])
    except binascii.Error:
        return False
    start = {b"\x30\x81": 3, b"\x30\x82": 4}.get(der[:2])
    return start is not None and len(der) >= start + int.from_bytes(der[2:start])
