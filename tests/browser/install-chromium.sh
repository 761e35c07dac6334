#!/bin/sh
# Install Chromium if it is missing and that needs no password.
set -eu
have() { command -v "$1" >/dev/null 2>&1; }
if have chromium || have chromium-browser; then exit 0; fi

sudo=
[ "$(id -u)" = 0 ] || sudo="sudo -n"
if have apt-get && $sudo true 2>/dev/null; then
    $sudo apt-get update
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends chromium
else
    echo "The browser tests need Chromium: install your system's chromium package." >&2
    exit 1
fi
