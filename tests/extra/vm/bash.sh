#!/bin/bash
# Cross-compile the patched bash for aarch64, from the tree that `make bash` keeps.
# Usage: bash.sh OUTPUT
set -euo pipefail
output=$(realpath -m "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset MAKEFLAGS MFLAGS MAKELEVEL

cp -a build/bash-source/. "$work"
cd "$work"
# configure cannot run its trial programs, so it is told what they find on Linux.
{
    ./configure --host=aarch64-linux-gnu --without-bash-malloc --disable-nls CFLAGS=-O0 \
        CC=aarch64-linux-gnu-gcc bash_cv_job_control_missing=present \
        bash_cv_sys_named_pipes=present bash_cv_func_sigsetjmp=present \
        bash_cv_getcwd_malloc=yes bash_cv_unusable_rtsigs=no bash_cv_wexitstatus_offset=8 &&
        make -j"$(nproc)" bash
} >log 2>&1 || { tail -n 40 log >&2 && exit 1; }
cp bash "$output"
