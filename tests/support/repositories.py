"""Making git repositories."""

import subprocess

GIT = ["git", "-c", "user.name=T", "-c", "user.email=t@t", "-c", "protocol.file.allow=always"]


def git(folder, *args):
    return subprocess.run([*GIT, *args], cwd=folder, check=True, capture_output=True, text=True)


def repository(folder):
    folder.mkdir(exist_ok=True)
    git(folder, "init")
    git(folder, "commit", "--allow-empty", "-m", "first")
    return folder
