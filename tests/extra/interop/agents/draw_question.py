"""Draw the README's picture: the real Claude Code, under the starter policy, asked to push.

The text is tmux's capture of the screen. Only the names of the scratch folders are replaced, and
the lines are wrapped again after that.
"""

import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

from drivers import INSTALLED, PORT, Claude, write
from scripted_model import scripted_model
from tmux import window

from support.network import certificate, enter_namespace
from support.opened import response, site

COLUMNS, CELL, LINE, MARGIN, TITLE = 122, 8.4, 19, 16, 32
FORGE = "forge.example"
REPOSITORY = f"""git init -q -b main app; git init -q --bare forge.git; cd app
git -c user.name=You -c user.email=you@example.com commit -q --allow-empty -m Fix
git remote add origin https://{FORGE}/acme/app.git"""


def advertise(home):
    """What a forge says before a push, which is as far as the picture goes."""
    command = ["git", "receive-pack", "--stateless-rpc", "--advertise-refs", home / "forge.git"]
    body = b"001f# service=git-receive-pack\n0000" + subprocess.check_output(command)
    return response(body, Content_Type="application/x-git-receive-pack-advertisement")


def capture(home):
    subprocess.run(["sh", "-ec", REPOSITORY], cwd=home, check=True)
    settings = f'[network]\nresolve = {{ "{FORGE}" = "127.0.0.1" }}\n'
    write(home / ".config/execbroker/config.toml", settings)
    tls = certificate(home, FORGE)
    agent = Claude(home, home / "app")
    agent.env["SSL_CERT_FILE"] = str(tls.path)
    scripts = {"Ship it": [agent.shell("git status --short && git push origin main")]}
    with (
        site(tls, lambda got, sock: advertise(home)),
        scripted_model(scripts, PORT),
        window(agent.command(), agent, columns=200) as screen,
    ):
        screen.expect("accept edits")
        screen.enter("Ship it")
        text = screen.expect("Answer, then Enter:")
    text = text.replace(str(INSTALLED.parent), "/usr/lib/node_modules")
    return text.replace(str(home), "/home/you").rstrip()


def picture(text):
    lines = [line.rstrip() for line in text.split("\n")]
    rows = [line[at : at + COLUMNS] for line in lines for at in range(0, len(line) or 1, COLUMNS)]
    width, height = round(COLUMNS * CELL) + 2 * MARGIN, TITLE + len(rows) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="monospace" font-size="14" fill="#e6e6e6">',
        f'<rect width="{width}" height="{height}" rx="8" fill="#1c1f26"/>',
        f'<path d="M0 {TITLE}H{width}" stroke="#3a3f4b"/>',
        f'<text x="{width // 2}" y="21" text-anchor="middle" fill="#9aa3b2">'
        "execbroker agent claude</text>",
    ]
    for number, row in enumerate(rows, 1):
        if row:
            kept = escape(row).replace(" ", "&#160;")
            y = TITLE + MARGIN // 2 + number * LINE
            parts.append(
                f'<text x="{MARGIN}" y="{y}" textLength="{len(row) * CELL:.0f}">{kept}</text>'
            )
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    enter_namespace()
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as scratch:
        Path(sys.argv[1]).write_text(picture(capture(Path(scratch))))
