#!/bin/sh
# Install the system packages that are missing, or print the one command that does.
# Usage: system-packages.sh PYTHON [GROUP]
#
# Without a group, it installs what compiles the programs and makes .venv. A group adds what one
# make target uses. To add a group, give it a block in `survey`, or name it in the `in_group` lines.
set -eu
python=$1
extra=${2-}

have() { command -v "$1" >/dev/null 2>&1; }
has_header() { echo "#include <$1>" | ${CC:-cc} -E - >/dev/null 2>&1; }
in_group() { case " $* " in *" $extra "*) ;; *) return 1 ;; esac; }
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
    # Where the kernel has Landlock (its call 444 gives the version), the demo and tests take that.
    landlock=$("$python" -c 'import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1) > 0)' \
        2>/dev/null) || true
    have bwrap || [ "$landlock" = True ] || want bubblewrap bubblewrap bubblewrap bubblewrap
    python_runs 'import ensurepip, venv' || want python3-venv python3 python python3
    if ! in_group "" fuzz vm; then have git || want git git git git; fi
    if in_group demo test hosts agents peers workday tools; then have curl || want curl curl curl curl; fi
    if in_group test hosts agents containers workday tools suites; then
        have setpriv || want util-linux util-linux util-linux "setpriv util-linux-misc"
        have ps || want procps procps-ng procps-ng procps
    fi
    if in_group test workday; then
        has_python_headers || want python3-dev python3-devel python python3-dev
    fi
    if in_group bash; then
        have patch || want patch patch patch patch
        have xz || want xz-utils xz xz xz
        have dpkg-source || [ "$manager" != apt-get ] || want dpkg-dev
    fi
    if in_group vm && [ "$manager" = apt-get ]; then # the system is made of Debian's packages
        have qemu-system-aarch64 || want qemu-system-arm
        have mmdebstrap || want mmdebstrap
        [ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || want debian-archive-keyring
        CC=aarch64-linux-gnu-gcc has_header stdio.h ||
            want "gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
        have cpio || want cpio
        have depmod || [ -x /sbin/depmod ] || want kmod
        have mke2fs || [ -x /sbin/mke2fs ] || want e2fsprogs
    fi
    if in_group containers; then
        have podman || want podman podman podman podman
        have busybox || want busybox-static busybox busybox busybox-static
        have docker || want docker.io moby-engine docker docker-cli # its client, against a mock
        have runc || want runc runc runc runc
        [ -x /usr/bin/python3 ] || want python3 python3 python python3 # packed into the image
        # Without root, Podman maps users with these.
        [ "$(id -u)" = 0 ] || have newuidmap || want uidmap shadow-utils shadow shadow-subids
    fi
    if in_group browser tools suites; then
        have chromium || have chromium-browser || want chromium chromium chromium chromium
    fi
    if in_group suites; then [ -x /usr/bin/python3 ] || want python3 python3 python python3; fi
    if in_group collectors; then
        ls /usr/lib*/rsyslog /usr/lib/*/rsyslog 2>/dev/null | grep -q lmnsd_ossl ||
            [ "$manager" = pacman ] || want rsyslog-openssl rsyslog-openssl rsyslog rsyslog-tls
        have journalctl || [ "$manager" = apk ] || want systemd systemd systemd systemd
    fi
    if in_group hosts; then
        have go || want golang-go golang go go
        [ -x /usr/bin/cargo ] || want cargo cargo rust cargo
        have javac || want default-jdk-headless java-latest-openjdk-devel jdk-openjdk openjdk17-jdk
        have psql || want postgresql-client postgresql postgresql postgresql-client
        have initdb || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 ||
            want postgresql postgresql-server postgresql postgresql
    fi
    if in_group test hosts; then
        have sshd || [ -x /usr/sbin/sshd ] || want openssh-server openssh-server openssh openssh
    fi
    # The packages of these tools are listed for apt only. Elsewhere a test skips without its tool.
    if in_group tools && [ "$manager" = apt-get ]; then
        for pair in ccache:ccache fakeroot:fakeroot redis-server:redis-server lsof:lsof \
            fuser:psmisc dig:bind9-dnsutils vim:vim gdb:gdb strace:strace ltrace:ltrace \
            tinyproxy:tinyproxy-bin microsocks:microsocks /usr/sbin/nginx:nginx-light \
            /usr/sbin/sshd:openssh-server rsync:rsync setfacl:acl; do
            have "${pair%:*}" || want "${pair#*:}"
        done
        ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || want postgresql
    fi
    if in_group peers; then # sandbox-runtime needs both
        have socat || want socat socat socat socat
        have rg || want ripgrep ripgrep ripgrep ripgrep
    fi
    if in_group fuzz; then
        echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
            clang -fsanitize=fuzzer,address,undefined -x c -o /dev/null - >/dev/null 2>&1 ||
            want "clang libclang-rt-dev" "clang compiler-rt" "clang compiler-rt" "clang compiler-rt"
    fi
    # The suite's Maven registry serves Debian's packages, so it needs apt.
    if in_group workday && [ "$manager" = apt-get ]; then
        for pair in go:golang-go javac:default-jdk-headless mvn:maven gradle:gradle cmake:cmake \
            sqlite3:sqlite3 script:bsdutils patch:patch strace:strace docker:docker.io \
            /usr/sbin/sshd:openssh-server nix-env:nix-bin patchelf:patchelf gh:gh; do
            have "${pair%:*}" || want "${pair#*:}"
        done
        ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || want postgresql
        /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || want python3-venv
        plugins=/usr/share/maven-repo/org/apache/maven/plugins
        for name in compiler install jar resources; do
            [ -d $plugins/maven-$name-plugin ] || want libmaven-$name-plugin-java
        done
        [ -d $plugins/maven-surefire-plugin ] || want libsurefire-java
        [ -d /usr/share/maven-repo/junit/junit/4.x ] || want junit4
    fi
    required=$missing
    have bwrap || want bubblewrap bubblewrap bubblewrap bubblewrap
    # Without musl the programs are only larger and slower to start. Alpine's cc is musl's already.
    have musl-gcc || [ "$manager" = apk ] || want musl-tools musl-gcc musl
    if in_group test peers; then have strace || want strace strace strace strace; fi
    if in_group agents; then
        have tmux || want tmux tmux tmux tmux
        have openssl || want openssl openssl openssl openssl
    fi
    if in_group test hosts agents peers workday tools; then
        have node || want nodejs nodejs nodejs nodejs
        have npm || want npm npm npm npm # a Node from another source brings its own
    fi
    if in_group test hosts collectors workday tools suites; then
        have openssl || want openssl openssl openssl openssl # makes test servers' certificates
        have ssh-keygen || want openssh-client openssh-clients openssh openssh-client
    fi
    if in_group test workday; then
        have dash || want dash dash dash dash
        have gdb || want gdb gdb gdb gdb
        # Tests run as an ordinary user, who cannot reach a cargo in another user's home.
        [ -x /usr/bin/cargo ] || want cargo cargo rust cargo
        have jq || want jq jq jq jq # a test reads the audit log with it
        have gpg-agent || want "gnupg gpg-agent" gnupg2 gnupg gnupg # signs commits
        have git-lfs || want git-lfs git-lfs git-lfs git-lfs
        have gh || want gh gh github-cli github-cli
    fi
    if in_group test collectors; then
        have rsyslogd || [ -x /usr/sbin/rsyslogd ] || [ "$manager" = pacman ] ||
            want rsyslog rsyslog rsyslog rsyslog # Arch has no official package
    fi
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
    echo "Optional, for faster programs, a stronger sandbox or a few tests: $install$missing" >&2
fi
