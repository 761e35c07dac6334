"""broken_machine.py FOLDER ARG...: execbroker, on a machine whose settings are files in FOLDER.

The user is an ordinary one, and the only programs are the mocks in FOLDER/bin.
"""

import os
import sys

from execbroker.base import obstacles
from execbroker.cli import doctor
from execbroker.cli.doctor import repairs
from execbroker.cli.main import main
from execbroker.sandbox.backends import bwrap, bwrap_causes

folder = sys.argv[1]


def find_bubblewrap(workspace):
    if not os.path.exists(path := f"{folder}/bin/bwrap"):
        raise bwrap_causes.missing()
    return path


os.environ["PATH"] = os.pathsep.join([os.getcwd(), f"{folder}/bin"])
os.geteuid = lambda: 1000
bwrap._find = find_bubblewrap
obstacles.SYSCTLS = f"{folder}/sys"
obstacles.in_container = lambda: os.path.exists(f"{folder}/container")
repairs.ETC, repairs.EXTRA_PROFILES, repairs.SBIN = f"{folder}/etc", f"{folder}/extra", ()
wanted = ("programs", "workspace", "settings", "sandbox", "ptrace")
doctor.CHECKS = [check for check in doctor.CHECKS if check.name in wanted]
print(f"status {main(sys.argv[2:])}")
