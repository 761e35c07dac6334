import os
import sys

# `python -m` puts the current folder first, and a sandbox can leave modules there.
try:
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        sys.path[0] = os.devnull
except FileNotFoundError:
    pass

from .cli.main import main

sys.exit(main())
