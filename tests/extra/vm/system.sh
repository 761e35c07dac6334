#!/bin/bash
# Unpack Debian 12 for aarch64, with its 6.1 kernel and the tests' Python packages.
# Usage: system.sh FOLDER PYTHON
#
# Nothing in it is run, so this needs neither root nor an emulator.
set -euo pipefail
root=$1 python=$2
packages=(
    linux-image-cloud-arm64 busybox-static base-files netbase libc-bin python3 bubblewrap
    bash dash coreutils findutils diffutils grep sed mawk tar gzip util-linux procps
    git curl openssl make gcc libc6-dev strace
)

rm -rf "$root"
mkdir -p "$root"
mmdebstrap --quiet --mode=chrootless --variant=extract --architectures=arm64 \
    --skip=check/chrootless --include="${packages[*]}" \
    --setup-hook='for each in bin sbin lib; do mkdir -p "$1/usr/$each"; ln -s "usr/$each" "$1/$each"; done' \
    bookworm "$root"
rm -rf "$root"/usr/share/{doc,info,locale,man} "$root"/var/{cache,lib}/apt

# The packages' own scripts would have made these.
ln -s gcc "$root/usr/bin/cc"
ln -s mawk "$root/usr/bin/awk"
printf '%s\n' root:x:0:0::/root:/bin/bash tester:x:54321:54321::/home/tester:/bin/bash \
    nobody:x:65534:65534::/:/bin/false >"$root/etc/passwd"
printf '%s\n' root:x:0: tester:x:54321: nogroup:x:65534: >"$root/etc/group"
printf '%s\n' '127.0.0.1 localhost' '::1 localhost' >"$root/etc/hosts"
echo 'nameserver 127.0.0.1' >"$root/etc/resolv.conf"
echo vm >"$root/etc/hostname"
cp "$root/usr/share/libc-bin/nsswitch.conf" "$root/etc"

site=$root/usr/local/lib/python3.11/dist-packages
mapfile -t needed < <("$python" -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")')
version=$("$python" -c 'import pytest; print(pytest.__version__)') # so that its bytecode fits
"$python" -m pip install --quiet --disable-pip-version-check --no-compile --target "$site" \
    --only-binary=:all: --python-version=3.11 \
    --platform=manylinux2014_aarch64 --platform=manylinux_2_28_aarch64 \
    "${needed[@]}" hypothesis "pytest==$version" pytest-timeout pytest-xdist trio
echo /checkout/broker >"$site/execbroker.pth"
# Compiling is many times slower under emulation. Only a Python 3.11 here saves that time.
"$python" -m compileall -qq -j0 -s "$root" -p / "$root/usr/lib/python3.11" "$site"
