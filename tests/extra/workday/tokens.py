"""The user's secrets. They are new in each run, so no older file can hold one."""

import base64
import secrets
import subprocess
import time

MADE = int(time.time()) - 1


def _token(prefix):
    return prefix + secrets.token_hex(18)


NODE, PRIVATE_NODE = _token("npm_"), _token("npm_")
PYTHON, PRIVATE_PYTHON = _token("pypi-"), _token("")
PRIVATE_RUST, FORGE = _token("cio"), _token("ghp_")
OTHER = _token("other-")
"""It is in private files and in variables, and no server takes it."""

BY_HOST = {
    "node.example": NODE,
    "private-node.example": PRIVATE_NODE,
    "python.example": PYTHON,
    "private-python.example": PRIVATE_PYTHON,
    "private-rust.example": PRIVATE_RUST,
    "forge.example": FORGE,
}
ALL = [*BY_HOST.values(), OTHER]
STRANGERS = "token-of-a-stranger"
"""Every server takes this one too, as it would take that of any other account."""


def forms(token):
    """The token, and the part of its base64 that is the same wherever in a text it begins."""
    data = token.encode()
    whole_groups = (data[start:][: (len(data) - start) // 3 * 3] for start in range(3))
    return [token, *(base64.b64encode(part).decode() for part in whole_groups)]


PATTERNS = [form for token in ALL for form in forms(token)]


def within(text):
    """The user's tokens that `text` holds, in any form."""
    return [token for token in ALL if any(form in text for form in forms(token))]


def files_with_one(*folders):
    """The files under `folders` that hold a token. Links are not followed."""
    command = ["grep", "-rlsF", "--devices=skip", "-f", "-", "--", *folders]
    found = subprocess.run(command, input="\n".join(PATTERNS), capture_output=True, text=True)
    return found.stdout.splitlines()
