#!/bin/sh
# Install the system packages that are missing, or print the one command that does.
# Usage: system-packages.sh PYTHON [containers|browser|collectors|hosts|peers|fuzz]
set -eu
python=$1
extra=${2-}

have() { command -v "$1" >/dev/null 2>&1; }
has_header() { echo "#include <$1>" | ${CC:-cc} -E - >/dev/null 2>&1; }
python_runs() { "$python" -c "$1" >/dev/null 2>&1; }
has_python_headers() {
    python_runs 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
}

manager=
for candidate in apt-get dnf pacman apk; do
    if have $candidate; then manager=$candidate && break; fi
done

# Adds the package for this system to `missing`. Its names are for apt, dnf, pacman and apk.
want() {
    case $manager in
        dnf) shift 1 ;;
        pacman) shift 2 ;;
        apk) shift 3 ;;
    esac
    case "$missing " in *" $1 "*) ;; *) missing="$missing $1" ;; esac
}

# Looks for what a package provides, so that a tool from any source counts.
survey() {
    missing=
    has_header stdio.h || want "gcc libc6-dev" "gcc glibc-static" gcc "gcc musl-dev"
    has_header linux/seccomp.h || want linux-libc-dev kernel-headers linux-api-headers linux-headers
    have make || want make make make make
    have bash || want bash bash bash bash
    have git || want git git git git
    have patch || want patch patch patch patch
    have xz || want xz-utils xz xz xz
    have dpkg-source || [ "$manager" != apt-get ] || want dpkg-dev
    # Where the kernel has Landlock (its call 444 gives the version), `auto` can do without.
    landlock=$("$python" -c 'import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1) > 0)' \
        2>/dev/null) || true
    have bwrap || [ "$landlock" = True ] || want bubblewrap bubblewrap bubblewrap bubblewrap
    have setpriv || want util-linux util-linux util-linux "setpriv util-linux-misc"
    have ps || want procps procps-ng procps-ng procps
    python_runs 'import ensurepip, venv' || want python3-venv python3 python python3
    has_python_headers || want python3-dev python3-devel python python3-dev
    if [ "$extra" = containers ]; then
        have podman || want podman podman podman podman
        have busybox || want busybox-static busybox busybox busybox-static
        have docker || want docker.io moby-engine docker docker-cli # its client, against a mock
        have runc || want runc runc runc runc
        [ -x /usr/bin/python3 ] || want python3 python3 python python3 # packed into the image
        # Without root, Podman maps users with these.
        [ "$(id -u)" = 0 ] || have newuidmap || want uidmap shadow-utils shadow shadow-subids
    fi
    if [ "$extra" = browser ]; then
        have chromium || have chromium-browser || want chromium chromium chromium chromium
    fi
    if [ "$extra" = collectors ]; then
        ls /usr/lib*/rsyslog /usr/lib/*/rsyslog 2>/dev/null | grep -q lmnsd_ossl ||
            [ "$manager" = pacman ] || want rsyslog-openssl rsyslog-openssl rsyslog rsyslog-tls
        have journalctl || [ "$manager" = apk ] || want systemd systemd systemd systemd
    fi
    if [ "$extra" = hosts ]; then
        have javac || want default-jdk-headless java-latest-openjdk-devel jdk-openjdk openjdk17-jdk
        have sshd || [ -x /usr/sbin/sshd ] || want openssh-server openssh-server openssh openssh
        have psql || want postgresql-client postgresql postgresql postgresql-client
        have initdb || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 ||
            want postgresql postgresql-server postgresql postgresql
    fi
    if [ "$extra" = peers ]; then # sandbox-runtime needs both
        have socat || want socat socat socat socat
        have rg || want ripgrep ripgrep ripgrep ripgrep
    fi
    if [ "$extra" = fuzz ]; then
        echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
            clang -fsanitize=fuzzer,address,undefined -x c -o /dev/null - >/dev/null 2>&1 ||
            want "clang libclang-rt-dev" "clang compiler-rt" "clang compiler-rt" "clang compiler-rt"
    fi
    required=$missing
    have bwrap || want bubblewrap bubblewrap bubblewrap bubblewrap
    # Without musl the programs are only larger and slower to start. Alpine's cc is musl's already.
    have musl-gcc || [ "$manager" = apk ] || want musl-tools musl-gcc musl
    have dash || want dash dash dash dash
    have strace || want strace strace strace strace
    have gdb || want gdb gdb gdb gdb
    have node || want nodejs nodejs nodejs nodejs
    have npm || want npm npm npm npm # a Node from another source brings its own
    # Tests run as an ordinary user, who cannot reach a cargo in another user's home.
    [ -x /usr/bin/cargo ] || want cargo cargo rust cargo
    have jq || want jq jq jq jq # a test reads the audit log with it
    have openssl || want openssl openssl openssl openssl # makes the certificates of test servers
    have gpg-agent || want "gnupg gpg-agent" gnupg2 gnupg gnupg # signs commits in the starter's tests
    have ssh-keygen || want openssh-client openssh-clients openssh openssh-client
    have git-lfs || want git-lfs git-lfs git-lfs git-lfs
    have curl || want curl curl curl curl
    have rsyslogd || [ -x /usr/sbin/rsyslogd ] || [ "$manager" = pacman ] ||
        want rsyslog rsyslog rsyslog rsyslog # Arch has no official package
}

survey
[ -n "$missing" ] || exit 0

sudo=
[ "$(id -u)" = 0 ] || sudo="sudo "
case $manager in
    apt-get) install="${sudo}apt-get update && ${sudo}apt-get install -y --no-install-recommends" ;;
    dnf) install="${sudo}dnf install -y" ;;
    pacman) install="${sudo}pacman -S --needed --noconfirm" ;;
    apk) install="${sudo}apk add" ;;
    *)
        [ -n "$required" ] || exit 0
        echo "Install your system's equivalents of these Debian packages:$missing" >&2
        exit 1
        ;;
esac

if [ -z "$sudo" ] || sudo -n true 2>/dev/null; then
    echo "Installing system packages:$missing"
    DEBIAN_FRONTEND=noninteractive sh -c "$install$missing" </dev/null || true
    survey
fi

if [ -n "$required" ]; then
    printf 'System packages are missing. Install them with:\n\n    %s\n\n' "$install$missing" >&2
    exit 1
elif [ -n "$missing" ]; then
    echo "Optional, for faster programs, \`make lint\` and a few tests: $install$missing" >&2
fi
