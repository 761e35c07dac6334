"""Node: npm, npx, pnpm, Yarn, Vite and husky."""

import json

from .task import area


def manifest(**more):
    scripts = {"test": "greet"} | more.pop("scripts", {})
    fields = {"name": "app", "version": "1.0.0", "license": "MIT", "scripts": scripts} | more
    return {"package.json": json.dumps(fields), ".gitignore": "node_modules\n"}


GREET = manifest(dependencies={"greet": "1"})
VITE = manifest(devDependencies={"vite": "6"}) | {
    "index.html": '<script type="module" src="/main.js"></script>\n',
    "main.js": "console.log('hello')\n",
}
HUSKY = manifest(devDependencies={"husky": "9"}, scripts={"prepare": "husky"}) | {
    ".husky/pre-commit": "echo hello\n"
}
DEV_SERVER = """node_modules/.bin/vite --host 127.0.0.1 >/dev/null &
shows() { for _ in {1..600}; do
    curl -s localhost:5173/main.js | grep "^console.log.*$1" && return; sleep 0.1; done; false; }
shows hello; sed -i s/hello/changed/ main.js; touch main.js; shows changed
# Vite prints an error if it is stopped while it scans for dependencies.
for _ in {1..600}; do test -e node_modules/.vite/deps/_metadata.json && break; sleep 0.1; done
kill $!"""
MEMBER = {"packages/a/package.json": GREET["package.json"].replace('"app"', '"a"')}
FNM = """mkdir -p -m 700 $XDG_RUNTIME_DIR/fnm_multishells; mkdir -p ~/node/bin
printf '#!/bin/sh\\necho the chosen one\\n' >~/node/bin/node; chmod +x ~/node/bin/node
ln -s ~/node $XDG_RUNTIME_DIR/fnm_multishells/1"""

task = area("Node", files=GREET)

TASKS = [
    task("npm-install", "npm install greet", "npm test; npm ls", files=manifest()),
    task("npm-first-use", "npm install", "npm ci --offline; npm test", caches=False),
    task(
        "npm-ci-from-the-users-cache",
        "npm ci --offline; npm test",
        before="npm i; rm -r node_modules",
    ),
    task(
        "npm-workspaces",
        "npm install; npm test -ws",
        files=manifest(workspaces=["packages/*"]) | MEMBER,
    ),
    task("npm-view-and-pack", "npm view greet version; npm pack -s", shows="app-1.0.0.tgz"),
    task("npm-version", "npm version minor; git log --oneline --decorate", shows="tag: v1.1.0"),
    task(
        "npm-publish",
        "npm publish -s",
        after="cat ../remote/published",
        shows="user gave node.example app 1.0.0\n",
        asks=["PUT node.example/app"],
    ),
    task(
        "npm-global",
        "npm install -g greet",
        "greet; npm ls -g",
        env={"PATH": "{HOME}/.npm-global/bin:{PATH}"},
        before="npm config set prefix '~/.npm-global'",
    ),
    task("npx", "npx -y greet", files={}),
    task(
        "npm-create",
        "npm create -y vite site -- --template vue; ls -A site",
        files={},
        shows="index.html",
    ),
    task("pnpm", "pnpm install -s", "pnpm add -s husky; pnpm test"),
    task("pnpm-first-use", "pnpm install -s", "pnpm add -s husky; pnpm test", caches=False),
    task("pnpm-after-the-user", "pnpm add -s husky; pnpm test", before="pnpm install"),
    task("pnpm-before-the-user", "pnpm install -s", after="pnpm add -s husky; pnpm test"),
    task(
        "pnpm-first-use-before-the-user",
        "pnpm install -s",
        after="pnpm add -s husky; pnpm test",
        caches=False,
    ),
    task("pnpm-dlx", "pnpm -s dlx greet", files={}),
    task(
        "yarn",
        "yarn -s install",
        "yarn -s add husky; yarn -s test",
    ),
    task("vite-build", "npm install; npx vite build; cat dist/assets/*.js", files=VITE),
    task(
        "vite-dev",
        DEV_SERVER,
        files=VITE,
        before="npm install",
        shows="changed",
    ),
    task(
        "husky-first-install",
        "npm install",
        "git commit -q --allow-empty -m two",
        files=HUSKY,
        asks=["change .git/config", "change .husky/_"],
    ),
    task(
        "husky-second-install",
        "npm install; git commit -q --allow-empty -m two",
        files=HUSKY,
        before="npm install",
    ),
    task(
        "husky-hook",
        "echo 'echo changed' >.husky/pre-commit",
        "git commit -qam two",
        files=HUSKY,
        before="npm install",
        shows="changed",
        asks=["change .husky/pre-commit"],
    ),
    task(
        "node-test",
        "node --test --test-reporter=tap | grep '^ok'",
        files={"a.test.js": "require('node:test')('hello', () => {})\n"},
    ),
    task(
        "version-manager",
        "node",
        env={"PATH": "{XDG_RUNTIME_DIR}/fnm_multishells/1/bin:{PATH}"},
        before=FNM,
        shows="the chosen one",
    ),
    task(
        "npm-start-again",
        "rm -rf node_modules package-lock.json; npm cache clean --force; npm install; npm test",
        before="npm install",
    ),
    task(
        "npm-local-package",
        "npm install ./packages/a; npm uninstall greet; npm ls",
        files=GREET | MEMBER,
        shows="a@1.0.0",
    ),
]
