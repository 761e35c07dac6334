"""One side of a comparison: a copy of a project in a lived-in home folder.

`python -m suites.side FOLDER SHARED COMMAND...` runs a command there, in namespaces of its own.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from workday import home, machine

from support import EXECBROKER, PYTHON, ROOT

FETCHED = ROOT / "build/suites"
_ADDED = Path(__file__).with_name("added")
# psutil's tests look at every process, and fail if those of another suite come and go meanwhile.
_OWN_PROCESSES = ["setpriv", "--pdeathsig=KILL", "unshare", "--map-current-user", "--pid"]
_OWN_PROCESSES += ["--mount-proc", "--kill-child"]


class Side:
    """Its files are in `folder`. Its commands see them at `shared`, as the other side's do."""

    def __init__(self, folder, shared, brokered):
        self.folder, self.shared, self.brokered = folder, shared, brokered
        self.project = folder / "home/code/project"

    def prepare(self, source, authority):
        home.write_files(self.folder / "home", authority)
        (self.folder / "tmp").mkdir()
        (self.folder / "tmp").chmod(0o1777)
        for part in (source, _ADDED):
            shutil.copytree(part, self.project, symlinks=True, dirs_exist_ok=True)
        subprocess.run(["cp", "-a", FETCHED / ".venv", self.project], check=True)
        start = "git init -q; echo /.venv >>.git/info/exclude; git add .; git commit -qm start"
        for command in (["bash", "-ec", start], [*EXECBROKER, "init"])[: 1 + self.brokered]:
            status, output = self._run(command)
            assert status == 0, output

    def test(self, command, selection=None):
        """The outcome and the words of each test, by its id."""
        (outcomes := self.project / "outcomes.json").unlink(missing_ok=True)
        if selection is not None:
            (self.project / "selection.json").write_text(json.dumps(selection))
        text = f'PATH="$PWD/.venv/bin:$PATH"; {command} -p record_outcomes --timeout=300'
        text += " --continue-on-collection-errors"
        shell = [*EXECBROKER, "run"] if self.brokered else ["bash"]
        status, output = self._run([*shell, "-c", text])
        # With 1, tests failed. With 5, none of the selected tests exists on this side.
        assert status in (0, 1, 5) and outcomes.exists(), f"{self.folder.name}: {output[-3000:]}"
        print(self.folder.name, *re.findall(r"(?m)^=+ (.* in [\d.]+s)", output)[-1:])
        return json.loads(outcomes.read_text())

    def _run(self, command):
        path = os.pathsep.join(str(ROOT / name) for name in ("tests", "tests/extra"))
        done = subprocess.run(
            [*_OWN_PROCESSES, sys.executable, "-m", __name__, self.folder, self.shared, *command],
            env={"PYTHONPATH": path, "PATH": os.environ["PATH"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=1200,
        )
        return done.returncode, done.stdout.decode(errors="replace")


def main(folder, shared, command):
    """This is process 1, so its end is that of all that the command left running."""
    machine.enter(Path(tempfile.mkdtemp(dir=folder)), shared / "home", None, online=False)
    machine.bind(folder, shared)
    if not any(Path(path).is_relative_to("/tmp") for path in (ROOT, PYTHON)):
        machine.bind(folder / "tmp", "/tmp")
    # One of watchdog's tests takes all that there are. This keeps it from the user's other work.
    Path("/proc/sys/user/max_inotify_instances").write_text("32")
    project = shared / "home/code/project"
    env = home.terminal(shared / "home", project)
    del env["GIT_AUTHOR_DATE"], env["GIT_COMMITTER_DATE"]  # Some tests expect a commit of today.
    os.posix_spawnp("sleep", ["sleep", "infinity"], env)  # A user has other processes too.
    child = subprocess.Popen(command, cwd=project, env=env, start_new_session=True)
    while (ended := os.wait())[0] != child.pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
