#!/bin/bash
# The first process of the virtual machine. It sets the system up, runs the tests and powers off.
set -eu
[ $$ = 1 ] || { echo "This runs only in the machine that \`make test-vm\` boots." >&2 && exit 1; }
trap 'busybox poweroff -f' EXIT
export PATH=/usr/bin:/usr/sbin LANG=C.UTF-8 CI=true TEST_SLOWDOWN=10 COLUMNS=120

busybox mount -t proc proc /proc
busybox mount -t sysfs sys /sys
busybox mount -t devtmpfs dev /dev
mkdir -p /dev/{pts,shm} /home/tester
busybox mount -t devpts -o ptmxmode=666 pts /dev/pts
busybox mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
for stream in 0:stdin 1:stdout 2:stderr; do ln -s "fd/${stream%:*}" "/dev/${stream#*:}"; done
chmod 1777 /tmp /var/tmp
chown -R tester: /checkout /home/tester
busybox hostname vm
busybox ip link set lo up
# The conformance suite needs an address that is not loopback. This one leads nowhere.
busybox ip address add 192.0.2.1/32 dev dummy0
busybox ip link set dummy0 up
ulimit -n 4096

uname -srm
cd /checkout
mapfile -t arguments <arguments
# pytest would compile the whole package of each plugin that it found by itself, which takes minutes.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
pytest=(python3 -m pytest -q --color=no --timeout=900 -p no:cacheprovider)
pytest+=(-p anyio.pytest_plugin -p pytest_timeout -p xdist.plugin)
status=0
HOME=/home/tester setpriv --reuid tester --regid tester --clear-groups \
    "${pytest[@]}" --numprocesses=2 --dist=worksteal "${arguments[@]}" </dev/null || status=1
# These come last, since nothing can lower Yama's highest scope again.
HOME=/root "${pytest[@]}" tests/extra/vm/test_yama.py </dev/null || status=1
[ $status != 0 ] || echo "Every test in the virtual machine passed."
