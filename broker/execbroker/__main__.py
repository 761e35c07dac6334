import os
import sys

from .cli.main import main

# `python -m` puts the current folder first, and a running sandbox can leave modules there.
try:
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]
except FileNotFoundError:
    pass

sys.exit(main())
