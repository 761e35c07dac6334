"""Leading options that do not change what a command does with its access. No I/O.

A rule that asks reads past these, so that a yes gives what the rule describes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..arguments.argv import Arguments
from ..arguments.known_options import TOOLS
from ..called_as import basename

# No value of these keys names a program, a file or an address.
_GIT_SETTING = r"""(?isx)
    (core\.(quotepath|abbrev|longpaths|precomposeunicode)|(color|advice|column)\.[\w.]+
    |diff\.(mnemonicprefix|noprefix)|protocol\.version|gc\.auto|maintenance\.auto
    |http\.postbuffer|push\.autosetupremote|user\.(name|email))(=.*)?"""
_PYTHON = r"(python|pypy)[\d.]*"
_PYTHON_FLAGS = r"-[bBEIOPqsSu]+"


def without_harmless_options(args: Arguments, programs: Iterable[str]) -> Arguments:
    words = list(args.words)
    if args.tool is TOOLS["git"]:
        for position in reversed(args.global_positions):
            setting = "".join(words[position + 1 : position + 2])
            if words[position] == "-c" and re.fullmatch(_GIT_SETTING, setting):
                del words[position : position + 2]
    elif all(re.fullmatch(_PYTHON, basename(program)) for program in programs):
        while words and re.fullmatch(_PYTHON_FLAGS, words[0]):
            del words[0]
    return args if len(words) == len(args.words) else Arguments(words, args.tool)
