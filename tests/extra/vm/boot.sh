#!/bin/bash
# Boot the aarch64 system with a copy of the checkout, run pytest in it, and fail if that failed.
# Usage: boot.sh FOLDER PYTHON [PYTEST_ARGUMENT...]
#
# FOLDER has what `make test-vm` built: root/, bash and bin/.
set -euo pipefail
vm=$1 python=$(realpath --no-symlinks "$2")
shift 2
root=$vm/root checkout=$vm/root/checkout
PATH=$PATH:/usr/sbin:/sbin
work=$(mktemp -d "$vm/boot.XXXXXX")
trap 'rm -rf "$work"' EXIT

rm -rf "$checkout"
mkdir -p "$checkout/build"
tar -c --exclude=__pycache__ --exclude=broker/execbroker/bin \
    broker docs examples patches tests pyproject.toml | tar -x -C "$checkout"
cp -r "$vm/bin" "$checkout/broker/execbroker"
cp "$vm/bash" "$checkout/build"
"$python" -m compileall -qq -s "$root" -p / "$checkout"/{broker,tests/support}
# Collecting here leaves pytest's own bytecode for the tests, and finds a wrong name before the boot.
(cd "$checkout" && PYTHONDONTWRITEBYTECODE='' "$python" -m pytest --collect-only \
    -p no:cacheprovider "$@" tests/extra/vm/test_yama.py) >"$work/collected" 2>&1 ||
    { cat "$work/collected" >&2 && exit 1; }
printf '%s\n' "$@" >"$checkout/arguments"
mke2fs -q -t ext4 -d "$root" "$work/disk" 4G >/dev/null

# The kernel needs modules to read that disk, so it starts from a small archive that has them.
# Nothing loads a module on demand there, so the archive also has those that the tests need.
# It lacks unix_diag, so that the keeper's check of sockets is tried without it.
kernel=$(echo "$root"/boot/vmlinuz-*)
release=${kernel##*/vmlinuz-}
mkdir -p "$work"/early/{dev,disk}
cp "$root/bin/busybox" "$work/early"
depmod --basedir "$root" "$release"
{
    echo '#!/busybox sh'
    modprobe --dirname "$root" --set-version "$release" --config /dev/null --show-depends \
        --all virtio_pci virtio_blk ext4 overlay dummy tcp_diag | while read -r verb module _; do
        [ "$verb" = insmod ] && [ ! -e "$work/early/${module##*/}" ] || continue
        cp "$module" "$work/early"
        echo "/busybox insmod /${module##*/}"
    done
    echo '/busybox mount -t devtmpfs dev /dev && /busybox mount -t ext4 /dev/vda /disk'
    echo 'exec /busybox switch_root /disk /bin/bash /checkout/tests/extra/vm/init.sh'
} >"$work/early/init"
chmod +x "$work/early/init"
(cd "$work/early" && find . | cpio --quiet -o -H newc) >"$work/initrd"

# Without the hardening options, and with fixed addresses, the emulator has less to do.
timeout --foreground 3000 qemu-system-aarch64 -M virt -cpu cortex-a72 -smp 2 -m 3G -nic none \
    -display none -monitor none -serial stdio -no-reboot -kernel "$kernel" -initrd "$work/initrd" \
    -append 'quiet loglevel=1 panic=-1 mitigations=off norandmaps init_on_alloc=0 execbroker_vm=1' \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" </dev/null | tee "$work/console"
grep -q '^Every test in the virtual machine passed\.' "$work/console" ||
    { echo "The tests in the virtual machine failed, or did not finish." >&2 && exit 1; }
