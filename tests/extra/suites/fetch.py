"""Fetch each project's source, and one environment that has the projects and their test tools.

Usage: python -m suites.fetch FOLDER
"""

import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .projects import PROJECTS

HERE = Path(__file__).parent


def pip(*words):
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]
    subprocess.run(command, check=True)


def fetch_source(project, folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as dest:
        pip("download", "--no-deps", "--no-binary", project.name, "--dest", dest, project.pin)
        (archive,) = Path(dest).iterdir()
        unpack = ["tar", "-xf", archive, "--no-same-owner", "--strip-components=1"]
        subprocess.run(unpack, cwd=folder, check=True)


def main(top):
    shutil.rmtree(top, ignore_errors=True)
    # The system's Python is one that every user and every sandbox can read.
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", top / ".venv"], check=True)
    install = ["--python", top / ".venv/bin/python", "install", "--no-deps"]
    with ThreadPoolExecutor() as pool:
        pins = [project.pin for project in PROJECTS]
        jobs = [pool.submit(pip, *install, "--requirement", HERE / "requirements.txt", *pins)]
        jobs += [pool.submit(fetch_source, project, top / project.name) for project in PROJECTS]
        for job in jobs:
            job.result()
    (packages,) = top.glob(".venv/lib/*/site-packages")
    for project in PROJECTS:
        if project.needs:
            target = top / project.name / packages.relative_to(top)
            pip(*install, "--no-compile", "--target", target, *project.needs)
    # psutil's tests import it from the source folder, so that gets the wheel's compiled part.
    for library in packages.glob("psutil/*.so"):
        shutil.copy(library, top / "psutil/psutil")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
