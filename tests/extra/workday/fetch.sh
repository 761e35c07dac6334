#!/bin/sh
# Install the tools that the system's packages lack, and fetch what the test registries serve.
# Usage: fetch.sh PYTHON FOLDER
set -eu
python=$1 folder=$2 here=$(dirname "$0")
pip="$folder/python/bin/python -m pip --quiet --disable-pip-version-check"
npm="npm install --no-audit --no-fund --no-package-lock --loglevel=error --prefix"

"$python" -m venv "$folder/python"
$pip install --requirement "$here/requirements.txt"
$npm "$folder/node" pnpm@10 yarn@1

rm -rf "$folder/wheels" "$folder/npm" "$folder/tarballs"
$pip download --only-binary :all: --dest "$folder/wheels" \
    build pip poetry-core pytest setuptools wheel
$npm "$folder/npm" --ignore-scripts create-vite@6 husky@9 vite@6
mkdir "$folder/tarballs"
cd "$folder/npm/node_modules"
for manifest in */package.json @*/*/package.json; do
    name=${manifest%/package.json}
    tar -czf "../../tarballs/$(echo "$name" | tr / +).tgz" -C "$name" --transform 's,^\.,package,' .
done
