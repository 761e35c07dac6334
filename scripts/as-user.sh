#!/bin/bash
# Run a command from the checkout's root as an ordinary user who owns a copy of the checkout.
# Usage: as-user.sh COMMAND [ARG...]
#
# The user and the copy exist only in a private mount namespace, so the machine gains no account
# and no folder's permissions change. The copy has the checkout's path, which keeps .venv valid.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$(pwd -P)

[ "$(id -u)" = 0 ] || exec "$@"

if [ "${1-}" != --in-namespace ]; then
    scratch=$(mktemp -d /var/tmp/execbroker-user.XXXXXX)
    trap 'rm -rf "$scratch"' EXIT
    unshare --mount --propagation private bash scripts/as-user.sh --in-namespace "$scratch" "$@"
    exit
fi
scratch=$2
shift 2

# Not `nobody`: inside a user namespace, every unmapped owner looks like that user.
id=54321
is_taken() { getent passwd "$1" >/dev/null || getent group "$1" >/dev/null; }
while is_taken $id || is_taken $((id + 1)); do id=$((id + 1)); done
name=tester$id
team=$((id + 1)) # Most people are in a second group, which a user namespace cannot map.
as_user=(setpriv --reuid $id --regid $id --groups $id,$team)

chmod 755 "$scratch"
mkdir "$scratch"/{home,checkout,python}
# tar, unlike cp, can bear a file that changes or goes while it is read (its status 1).
{ tar -c --exclude='./.*_cache' --warning=no-file-changed . || [ $? = 1 ]; } |
    tar -x -C "$scratch/checkout"
chown -hR $id:$id "$scratch"/{home,checkout}

{ cat /etc/passwd; echo "$name:x:$id:$id::$scratch/home:/bin/bash"; } >"$scratch/passwd"
{ cat /etc/group; echo "$name:x:$id:"; echo "team$team:x:$team:$name"; } >"$scratch/group"
chmod 644 "$scratch"/{passwd,group}
mount --bind "$scratch/passwd" /etc/passwd
mount --bind "$scratch/group" /etc/group

# Mount SOURCE at TARGET. An ancestor that the user cannot enter is covered by an empty folder.
show_at() {
    local source=$1 target=$2 folder= part parts
    IFS=/ read -ra parts <<<"$(dirname "$target")"
    for part in "${parts[@]:1}"; do
        folder+=/$part
        if [ -d "$folder" ] && ! "${as_user[@]}" test -x "$folder"; then
            mount -t tmpfs -o mode=755 tmpfs "$folder"
        fi
    done
    (umask 022 && mkdir -p "$target")
    mount --bind "$source" "$target"
}

python=$(.venv/bin/python -c 'import sys; print(sys.base_prefix)')
mount --rbind "$python" "$scratch/python" # held here, since its own path may be covered next
show_at "$scratch/checkout" "$checkout"
"${as_user[@]}" test -x "$python" || show_at "$scratch/python" "$python"
umount --recursive "$scratch/python"
cd "$checkout"

# A folder on PATH that cannot be searched would turn "not found" into "permission denied".
path=
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}"; do
    if "${as_user[@]}" test -x "$folder"; then path+=${path:+:}$folder; fi
done

variables=("HOME=$scratch/home" "USER=$name" "LOGNAME=$name" "PATH=$path" SHELL=/bin/bash)
for variable in CI CC LANG LC_ALL TERM PYTEST_ADDOPTS; do
    if [ -n "${!variable-}" ]; then variables+=("$variable=${!variable}"); fi
done
exec "${as_user[@]}" env -i "${variables[@]}" "$@"
