#!/bin/bash
# Fetch the tools that the system's packages lack, and what the test registries serve.
# Usage: fetch.sh FOLDER
#
# The tests install from FOLDER into a home folder. A manager that cannot be had is left out of
# FOLDER/managers, and its tasks are skipped.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
mkdir -p "$1"
cd "$1"
rm -rf apps channel managers node npm tarballs wheels work
mkdir channel managers tarballs work
npm=(npm install --no-audit --no-fund --no-package-lock --loglevel=error --prefix)

from_pip() {
    /usr/bin/python3 -m venv work/python # The home folder's Python is a copy of this one.
    local pip=(work/python/bin/python -m pip --quiet --disable-pip-version-check)
    "${pip[@]}" install --target apps --requirement "$here/requirements.txt"
    mv apps/bin/{uv,uvx} managers
    "${pip[@]}" download --only-binary :all: --dest wheels \
        build pip poetry-core pytest setuptools wheel
}

# The system's Node, packed as its makers pack it.
node_archive() {
    local npm_folder
    npm_folder=$(dirname "$(dirname "$(realpath "$(command -v npm)")")")
    mkdir -p work/runtime/{bin,include,lib/node_modules,share}
    cp -L "$(command -v node)" work/runtime/bin
    cp -rL "$npm_folder" work/runtime/lib/node_modules/npm
    ln -s ../lib/node_modules/npm/bin/npm-cli.js work/runtime/bin/npm
    ln -s ../lib/node_modules/npm/bin/npx-cli.js work/runtime/bin/npx
    tar -c -C work runtime | gzip -1 >node.tar.gz
}

from_npm() {
    local bun manifest name
    bun=@oven/bun-linux-$(uname -m | sed s/x86_64/x64/)
    "${npm[@]}" node pnpm@10 yarn@1
    "${npm[@]}" work/node n@10 "$bun@1"
    mv work/node/node_modules/{n/bin/n,"$bun"/bin/bun} managers
    node_archive
    "${npm[@]}" npm --ignore-scripts create-vite@6 husky@9 vite@6
    cd npm/node_modules
    for manifest in */package.json @*/*/package.json; do
        name=${manifest%/package.json}
        tar -czf "../../tarballs/${name/\//+}.tgz" -C "$name" --transform 's,^\.,package,' .
    done
}

# These are only unpacked, since their own installers put them in the home folder.
from_apt() {
    local mirror options=(-qq -o "APT::Sandbox::User=$(id -un)")
    mkdir -p work/apt/lists/partial
    cd work/apt
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    if [ -n "$mirror" ]; then # Debian has pyenv from release 13 on.
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" \
            >sources.list
        options+=(-o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null)
        options+=(-o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o Acquire::Languages=none)
        apt-get "${options[@]}" update
    fi
    for folder in share/pyenv lib/rbenv; do
        apt-get "${options[@]}" download "${folder#*/}" || continue
        dpkg-deb --extract "${folder#*/}"_*.deb .
        mv "usr/$folder" ../../managers
    done
}

from_conda() {
    command -v micromamba >/dev/null || return 0
    cp "$(command -v micromamba)" managers
    CONDA_PKGS_DIRS=$PWD/work/pkgs micromamba create -qy --download-only --name unused \
        --root-prefix "$PWD/work/conda" --override-channels --channel conda-forge \
        python=3.12 pip conda fnm gh mise pixi ruby=3.4
    find work/pkgs -path '*/info/repodata_record.json' | while read -r record; do
        local package=${record%/info/*}
        case $(jq -r .name "$record") in
            fnm | gh | mise | pixi) cp "$package/bin/$(jq -r .name "$record")" managers ;;
            *) cp "${package%/*}/$(jq -r .fn "$record")" channel && jq -c . "$record" ;;
        esac
    done >channel/records
    recent_rust
}

# Cargo logs in to a private index from 1.74 on, and Debian 12's is older.
recent_rust() {
    CONDA_PKGS_DIRS=$PWD/work/rust-pkgs micromamba create -qy --no-deps --prefix "$PWD/work/rust" \
        --root-prefix "$PWD/work/conda" --override-channels --channel conda-forge \
        rust=1.85 "rust-std-$(uname -m)-unknown-linux-gnu=1.85"
    mkdir -p managers/rust/{bin,lib}
    cp work/rust/bin/{cargo,rustc} managers/rust/bin
    cp -a work/rust/lib/{rustlib,*.so*} managers/rust/lib
    rm -rf managers/rust/lib/rustlib/*/{bin,lib/libLLVM*,lib/*_rt.*san.a}
}

jobs=()
for source in pip npm apt conda; do
    "from_$source" &
    jobs+=($!)
done
# Debian 12 has no rustup, and that of Debian 13 needs a newer C library.
if command -v rustup >/dev/null; then cp "$(command -v rustup)" managers; fi
failed=0
for job in "${jobs[@]}"; do wait "$job" || failed=1; done
rm -rf work
exit $failed
