"""Java's trust stores, which no variable replaces without a line of noise from every JVM.

A store is written as JKS, which every version reads, with its password or with none.
"""

from __future__ import annotations

import binascii
import glob
import hashlib
import os
import re
import shutil
import struct
from collections.abc import Iterable, Mapping, Sequence

USUAL_PASSWORD = "changeit"
SYSTEM_STORES = ("/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts")
SYSTEM_JDKS = ("/usr/lib/jvm", "/usr/lib64/jvm", "/usr/java", "/opt/java")
STORES_OF_A_JDK = tuple(
    f"{folder}/security/{name}"
    for folder in ("lib", "jre/lib")
    for name in ("jssecacerts", "cacerts")
)
LAUNCHER_VARIABLES = ("MAVEN_OPTS", "GRADLE_OPTS")
"""Maven and Gradle pass these to Java, which then says nothing about them."""
STORE_OPTION = "-Djavax.net.ssl.trustStore="

_USERS_JDKS = """.sdkman/candidates/java .jdks .gradle/jdks .jenv/versions .jabba/jdk
    .asdf/installs/java .local/share/mise/installs/java"""
_MOVED = (("SDKMAN_DIR", "candidates/java"), ("GRADLE_USER_HOME", "jdks"))
_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "JAVA_OPTS", "SBT_OPTS")
_PROPERTY = r"""javax\.net\.ssl\.trustStore(Password)?[ \t]*=[ \t]*["']?([^\s"']+)"""
_MAGIC = b"\xfe\xed\xfe\xed\0\0\0\2"
_DIGEST = 20


def stores_in_use(variables: Mapping[str, str]) -> list[str]:
    """Those of the JDK that Maven and Gradle would take, and of the one on PATH."""
    homes = [variables.get("JAVA_HOME", "")]
    if program := shutil.which("java", path=variables.get("PATH")):
        homes.append(os.path.dirname(os.path.dirname(os.path.realpath(program))))
    return _stores_of(filter(os.path.isabs, homes))


def installed_stores(variables: Mapping[str, str]) -> list[str]:
    folders = [*SYSTEM_JDKS, *(os.path.expanduser(f"~/{each}") for each in _USERS_JDKS.split())]
    folders += (f"{variables[name]}/{part}" for name, part in _MOVED if name in variables)
    homes = [home for folder in folders for home in glob.glob(f"{glob.escape(folder)}/*")]
    return [*filter(os.path.isfile, SYSTEM_STORES), *_stores_of(homes)]


def _stores_of(homes: Iterable[str]) -> list[str]:
    paths = (f"{home}/{store}" for home in homes for store in STORES_OF_A_JDK)
    return list(filter(os.path.isfile, paths))


def options_in(variables: Mapping[str, str]) -> list[str]:
    return [variables.get(name, "") for name in (*_VARIABLES, *LAUNCHER_VARIABLES)]


def named_in(texts: Iterable[str]) -> tuple[list[str], list[str]]:
    """The stores and the passwords that these options or properties name."""
    found = [each for text in texts if text for each in re.findall(_PROPERTY, text)]
    stores = [value for is_password, value in found if not is_password]
    return stores, [value for is_password, value in found if is_password]


def extended(store: bytes, passwords: Sequence[str], added: Sequence[bytes]) -> bytes:
    """`store` with these PEM certificates too, or nothing if no password opens it."""
    for password in (USUAL_PASSWORD, *passwords):
        if not store.startswith(_MAGIC):
            if (held := _read_pkcs12(store, password)) is not None:
                return _sealed(b"", 0, [*held, *map(_der, added)], password)
        elif _digest(store[:-_DIGEST], password) == store[-_DIGEST:]:
            count = int.from_bytes(store[8:12])
            return _sealed(store[12:-_DIGEST], count, list(map(_der, added)), password)
    return b""


def new_store(certificates: Sequence[bytes]) -> bytes:
    return _sealed(b"", 0, list(map(_der, certificates)), USUAL_PASSWORD)


def _read_pkcs12(store: bytes, password: str) -> list[bytes] | None:
    import warnings

    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

    try:
        with warnings.catch_warnings(action="ignore"):  # Some old roots have no serial number.
            held = pkcs12.load_pkcs12(store, password.encode())
            certificates = [each.certificate for each in held.additional_certs]
    except (ValueError, UnsupportedAlgorithm):
        return None
    # A store that is also the client's key store would lose its key.
    return None if held.key else [each.public_bytes(Encoding.DER) for each in certificates]


def _sealed(entries: bytes, count: int, certificates: Sequence[bytes], password: str) -> bytes:
    parts = [_MAGIC, struct.pack(">I", count + len(certificates)), entries]
    for der in certificates:
        alias = b"execbroker-" + hashlib.sha256(der).hexdigest()[:16].encode()
        # A trusted certificate has the tag 2, an alias, a time, a type and its bytes.
        parts += [struct.pack(">IH", 2, len(alias)), alias]
        parts += [struct.pack(">QH5sI", 0, 5, b"X.509", len(der)), der]
    body = b"".join(parts)
    return body + _digest(body, password)


def _digest(body: bytes, password: str) -> bytes:
    salted = password.encode("utf-16-be", "replace") + b"Mighty Aphrodite" + body
    return hashlib.sha1(salted, usedforsecurity=False).digest()


def _der(certificate: bytes) -> bytes:
    return binascii.a2b_base64(certificate.split(b"-----")[2])
