"""Credential files cannot be read in the sandbox."""

from execbroker import EscalateServer, Policy
from support import script

SECRET = """.hermes/.anthropic_oauth.json .hermes/auth/google_oauth.json .hermes/mcp-tokens/a.json
    .hermes/.env .hermes/profiles/work/.env .hermes/profiles/work/auth.json .codex/auth.json
    .codex/.credentials.json .m2/settings.xml .gradle/gradle.properties moved[1]/profiles/a/.env
    snap/firefox/common/.mozilla/firefox/a/logins.json snap/chromium/common/chromium/Default/Cookies
    .var/app/org.mozilla.firefox/.mozilla/key4.db .config/microsoft-edge/Default/Cookies"""
ORDINARY = ".hermes/profiles/work/SOUL.md .codex/config.toml .m2/repository/a.pom snap/go/x"


def test_secrets_are_hidden_and_their_neighbours_are_not(home, workspace, monkeypatch):
    monkeypatch.setenv("HERMES_HOME", str(home / "moved[1]"))
    for name in f"{SECRET} {ORDINARY}".split():
        script(home / name, "hunter2", shebang="")
    server = EscalateServer(Policy.parse(""), workspace=workspace, read="~")
    found = server.exec_blocking("cd; grep -rl hunter2 .").stdout.decode().split()
    assert sorted(found) == sorted(f"./{name}" for name in ORDINARY.split())
    assert b"Permission denied" in server.exec_blocking("cat ~/.m2/settings.xml").stderr
