"""Sigma rules, converted by pySigma, over the events of a real session."""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import yaml
from sigma.backends.sqlite import sqliteBackend
from sigma.collection import SigmaCollection
from sigma.processing.pipeline import ProcessingPipeline

from execbroker.audit.writer import user_name
from support import ROOT, execbroker, script
from support.network import isolated

INSTALL = """
echo 'all:' >> Makefile
cp /bin/true part && mv part helper && chmod +x helper
mkdir sub && cd sub && ../helper --quiet
rm ../notes.txt
curl -s https://paste.example/
curl -s http://192.0.2.1:4444/
sh -c 'echo aGk= | base64 -d'
"""
TRUE = hashlib.sha256(Path("/bin/true").read_bytes()).hexdigest().upper()

# Each row has a rule's category, its selection, and the end of the message of its one match.
RULES = [
    ("process_creation", {"Image|endswith": "/base64", "CommandLine|contains": " -d"}, "base64"),
    ("process_creation", {"Image|endswith": "/sh", "CommandLine|contains": " -c "}, "sh"),
    ("process_creation", {"ParentImage|endswith": "/sh"}, "base64"),
    ("process_creation", {"ParentCommandLine|contains|all": ["sh -c", "aGk="]}, "base64"),
    ("process_creation", {"CurrentDirectory|endswith": "/sub", "Image|endswith": "/rm"}, "rm"),
    ("process_creation", {"User": user_name(), "CommandLine|contains": "chmod +x"}, "chmod"),
    ("process_creation", {"Hashes|contains": f"SHA256={TRUE}"}, "helper"),
    ("process_creation", {"sha256": TRUE}, "helper"),
    ("network_connection", {"DestinationHostname": "paste.example", "Initiated": "true"}, ":443"),
    ("network_connection", {"Image|endswith": "/curl", "DestinationPort": 4444}, ":4444"),
    ("network_connection", {"DestinationIp|cidr": "192.0.2.0/24", "Protocol": "tcp"}, ":4444"),
    (
        "network_connection",
        {"CommandLine|contains": "https", "ParentImage|endswith": "/install.sh"},
        ":443",
    ),
    ("file_event", {"TargetFilename|endswith": "/Makefile", "Image|endswith": ".sh"}, "Makefile"),
    ("file_event", {"Image|endswith": "/cp", "User": user_name()}, "part"),
    (
        "file_rename",
        {"SourceFilename|endswith": "/part", "TargetFilename|endswith": "/helper"},
        "helper",
    ),
    (
        "file_delete",
        {"TargetFilename|endswith": ".txt", "CommandLine|startswith": "rm "},
        "notes.txt",
    ),
]


def flat(value, name=""):
    if not isinstance(value, dict | list):
        return {name[1:]: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in parts for k, v in flat(part, f"{name}.{key}").items()}


def query(category, selection):
    rule = {"title": "A test", "logsource": {"product": "linux", "category": category}}
    rule["detection"] = {"selection": selection, "condition": "selection"}
    pipeline = ProcessingPipeline.from_yaml((ROOT / "examples/siem/sigma-pipeline.yml").read_text())
    (text,) = sqliteBackend(pipeline).convert(SigmaCollection.from_yaml(yaml.dump(rule)))
    return text.replace("<TABLE_NAME>", "logs")


@isolated
def test_each_rule_matches_its_event_and_no_other(workspace, outside):
    for name in ("Makefile", "notes.txt"):
        (workspace / name).write_text("old\n")
    script(workspace / "install.sh", INSTALL)
    options = ["--gate", "trace", "--allow-host", "index.example"]
    done = execbroker("run", *options, "--", "./install.sh", cwd=workspace)
    assert done.stdout == b"hi", done.stderr
    events = [flat(json.loads(line)) for line in execbroker("audit", "export").stdout.splitlines()]
    columns = sorted({name for event in events for name in event})
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        database.execute(
            f"CREATE TABLE logs ({', '.join(f'`{c}` COLLATE NOCASE' for c in columns)})"
        )
        rows = [[event.get(name) for name in columns] for event in events]
        database.executemany(f"INSERT INTO logs VALUES ({','.join('?' * len(columns))})", rows)
        wrong = []
        for category, selection, ending in RULES:
            found = [row["message"] for row in database.execute(query(category, selection))]
            if len(found) != 1 or not found[0].endswith(ending):
                wrong.append((selection, found))
    assert not wrong, wrong
