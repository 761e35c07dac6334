#!/bin/bash
# A job under execbroker, in a scratch git repository. Run it with `make demo`.
set -euo pipefail
examples=$(cd "$(dirname "$0")" && pwd)

# Not under /tmp, since the sandbox has a /tmp of its own.
scratch=$(mktemp -d /var/tmp/execbroker-demo.XXXXXX)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$scratch"' EXIT

# Your own settings, logs and repositories play no part, nor does the make that started this.
export HOME=$scratch/home
unset "${!XDG_@}" "${!GIT_@}" "${!MAKE@}" MFLAGS

# Show a command, then run it.
show() {
    local word line=$
    for word; do
        [[ $word != *" "* ]] || word="'$word'"
        line+=" $word"
    done
    echo "$line"
    "$@"
}

# Print a claim if the command after it bears it out, else fail.
check() {
    local claim=$1
    shift
    "$@" || { echo "FAILED: $claim" >&2 && exit 1; }
    echo "ok: $claim"
}

mkdir "$scratch"/{home,app,releases,tools}
cat >"$scratch/tools/publish" <<SH
#!/bin/sh
cp -P $scratch/app/hello $scratch/releases/ && echo "Published hello."
SH
chmod +x "$scratch/tools/publish"
PATH=$scratch/tools:$PATH

cd "$scratch/app"
cat >hello.c <<'C'
#include <stdio.h>
int main(void) { puts("Hello from a program built in the sandbox."); }
C
printf 'pristine:\n\trm -f *.o && git reset --hard\n' >Makefile
git init --quiet
git add hello.c Makefile
git -c user.name=Demo -c user.email=demo@example.com commit --quiet -m "Say hello"
echo "/* Work that is not committed yet. */" >>hello.c
cp "$examples"/{demo.rules,demo-job.sh} ..

# execbroker never takes a weaker sandbox by itself. A demo can afford to, if it says so.
settings=~/.config/execbroker/config.toml
mkdir -p "${settings%/*}"
if ! refusal=$(execbroker run -- true 2>&1 </dev/null); then
    echo "$refusal" >&2
    [[ $refusal == *"--sandbox landlock"* ]] || exit 1
    printf '\nThis demo accepts the weaker sandbox, with sandbox = "landlock".\n\n'
    echo 'sandbox = "landlock"' >"$settings"
fi

echo "An agent works in the repository app/, from inside a sandbox. Its rules are:"
echo
sed -n 's/^rule/    &/p' ../demo.rules
echo
show execbroker run --rules ../demo.rules --audit ../audit.jsonl --read ../demo-job.sh \
    -c '. ../demo-job.sh' </dev/null

printf '\n6. Every verdict is in the audit log, which shows any later change.\n'
show execbroker audit show ../audit.jsonl
show execbroker audit verify ../audit.jsonl

# A server on this machine plays paste.example, so the demo needs no network.
exec {banner}< <(exec python3 -u -m http.server --bind 127.0.0.1 0 -d ../releases 2>../requests)
server=$!
read -r -u "$banner" _ _ _ _ _ port _
printf '[network]\nresolve = { "paste.example" = "127.0.0.1" }\n' >>"$settings"

printf '\n7. The sandbox reaches only the hosts that a rule names.\n'
if show execbroker run --rules ../demo.rules -- curl -sS -d @hello.c "http://paste.example:$port/"; then
    echo "Unexpected: this command succeeds." >&2 && exit 1
fi </dev/null

printf '\n8. Undo takes back what a command did, even to work that was never committed.\n'
cp hello.c ../before.c
show execbroker run -- rm hello.c </dev/null
test ! -e hello.c
show execbroker undo

printf '\nChecked from outside the sandbox:\n'
check "the build made app/hello" test -x hello
check "the stopped write left no file" test ! -e ../releases/sneaked
check "the escalated command wrote releases/hello" cmp hello ../releases/hello
check "the denied commands discarded nothing" grep -q "not committed yet" hello.c
check "the refused host got no request" test ! -s ../requests
check "undo brought hello.c back" cmp hello.c ../before.c
for action in run escalate deny; do
    check "the log has the verdict $action" grep -Eq "\"action\": ?\"$action\"" ../audit.jsonl
done
