"""The keeper's files call each other in one direction, as csrc/keeper/keeper.h says."""

import graphlib
import os
import re
import subprocess

import pytest

from support import ROOT

KEEPER = ROOT / "csrc/keeper"


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    """For each file, the files whose functions or variables its object needs."""
    built = tmp_path_factory.mktemp("keeper") / "one.o"
    homes, needs = {}, {}
    for source in KEEPER.rglob("*.c"):
        flags = ["-std=c11", "-D_GNU_SOURCE=", f"-I{ROOT}/csrc/common"]
        subprocess.run(["cc", *flags, "-c", source, "-o", built], check=True)
        listed = subprocess.check_output(["nm", "-gP", built], text=True)
        kinds = dict(line.split()[:2] for line in listed.splitlines())
        name = str(source.relative_to(KEEPER))
        homes |= {symbol: name for symbol in kinds if kinds[symbol] != "U"}
        needs[name] = [symbol for symbol in kinds if kinds[symbol] == "U"]
    return {name: {homes[each] for each in needs[name] if each in homes} for name in needs}


@pytest.mark.heavy
def test_no_files_call_each_other_in_a_circle_and_folders_call_only_downwards(uses):
    assert "job.c" in uses["main.c"]
    graphlib.TopologicalSorter(uses).prepare()  # A CycleError names the files.

    order = re.findall(r"^ \*   (\.|\w+)/? ", (KEEPER / "keeper.h").read_text(), re.MULTILINE)
    level = {name: order.index(os.path.dirname(name) or ".") for name in uses}
    assert [(name, used) for name in uses for used in uses[name] if level[used] < level[name]] == []
