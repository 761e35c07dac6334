"""Databases, and what an agent does between the builds."""

from .task import area

INITDB = "initdb -N -A trust data >/dev/null\n"
QUERY = """psql -d postgres -c "create table t as select 'hello' as word" -c 'table t'\n"""
START = "pg_ctl -D data -l data/log -o '-F -k {}' start >/dev/null\n"
STOP = "pg_ctl -D data stop >/dev/null"
SERVER = """python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
curl -s --retry 60 --retry-delay 1 --retry-connrefused 127.0.0.1:8000/a; kill $!"""

UNKNOWN = """mkdir -p ~/apps/tally/{bin,share}; echo visits: >~/apps/tally/share/label
cat >~/apps/tally/bin/tally <<'END'
#!/bin/sh -e
for folder in ~/.tally ~/.config/tally ~/.cache/tally; do
    mkdir -p "$folder"; echo >>"$folder/visits"
    echo "$(cat "${0%/bin/*}/share/label") $(wc -l <"$folder/visits")"
done
END
chmod +x ~/apps/tally/bin/tally; bashrc 'export PATH="$HOME/apps/tally/bin:$PATH"'"""

POSTGRES_STATE = ("/data/log", "*/pgstat.stat", "*/pg_control", "*/pg_internal.init", "*/pg_wal/0*")

database = area("Databases", unstable=POSTGRES_STATE)
task = area("Shell", files={"a": "hello\n"})

TASKS = [
    database(
        "sqlite",
        """sqlite3 db "pragma journal_mode=wal; create table t as select 'hello'" """,
        "sqlite3 db .dump",
    ),
    database(
        "postgres-by-tcp", INITDB + START.format('""') + "export PGHOST=localhost\n" + QUERY + STOP
    ),
    database(
        "postgres-by-socket",
        INITDB + START.format("/tmp -p 54329") + "export PGHOST=/tmp PGPORT=54329\n" + QUERY + STOP,
    ),
    task(
        "search-and-edit",
        "grep -rn hello --include=a .; find . -name a | xargs sed -i s/h/H/; diff a <(echo Hello)",
    ),
    task("patch", "echo more >>a; git diff >change; git restore a; patch -p1 <change; cat a"),
    task(
        "archive",
        "tar czf a.tgz a; mkdir out; tar xzf a.tgz -C out; cp -a out copy; cat copy/a",
    ),
    task("new-script", "printf '#!/usr/bin/env bash\\necho hello' >job; chmod +x job; ./job"),
    task(
        "temporary-files",
        'for d in /tmp /var/tmp /dev/shm; do f=$(mktemp -p $d); cp a "$f"; cat "$f"; rm "$f"; done',
    ),
    task("standard-streams", "cat a | cat /dev/stdin | tee /dev/stderr | cat"),
    task(
        "background-jobs",
        "sleep 60 & kill $!; wait $! || echo $?; timeout 0.1 sleep 60 || echo $?",
        shows="143\n124",
    ),
    task("who-and-where", "whoami; id -u; pwd; echo ~; umask; nproc; uname -sr; hostname; cat a"),
    task("terminal", "script -qec 'test -t 0 && echo hello' /dev/null"),
    task("local-server", SERVER),
    task("download", "curl -fsS https://rust.example/config.json | jq -r .dl", shows="/crates"),
    task("service-on-the-machine", "curl -fsS localhost", asks=["host localhost"]),
    task("missing-command", "no-such-command", status=127, shows="not found"),
    task(
        "model-in-the-cache",
        "cat ~/.cache/huggingface/hub/models--a/weights",
        before="mkdir -p ~/.cache/huggingface/hub/models--a; cp a $_/weights",
    ),
    task(
        "unknown-tool",
        "tally",
        "tally",
        installs=UNKNOWN,
        shows="visits: 2\n" * 3,
        makes=("~/.tally", "~/.config/tally", "~/.cache/tally"),
    ),
    task("env-file", "cp a .env; cat .env"),
    task(
        "agent-settings",
        "mkdir .claude; cp a .claude/settings.local.json",
        "cat .claude/*",
        asks=["change .claude/settings.local.json"],
    ),
    task("locks-and-pipes", "mkfifo p; flock lock cat p & cat a >p; wait; rm p"),
    task(
        "own-processes",
        "nohup sleep 60 >/dev/null 2>&1 & ps -o ppid= -p $! | grep -c $$; kill $!",
        shows="1",
    ),
    task(
        "links-and-times",
        "ln a b; ln -s a c; touch -d 2020-01-01 a; chmod 600 b; stat -c '%h %a %Y' a; cat c",
    ),
]
