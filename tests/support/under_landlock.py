"""The command line, with `auto` standing for Landlock. See without_namespaces.py."""

import sys

from execbroker.cli.main import main
from execbroker.settings import FIRST_CHOICE

FIRST_CHOICE["sandbox"] = "landlock"
sys.exit(main())
