"""The package exports what it says, and nothing else."""

import execbroker as package


def test_every_exported_name_resolves_and_no_other():
    assert all(hasattr(package, name) and name in dir(package) for name in package.__all__)
    assert sorted(sum(package._HOMES.values(), ())) == sorted(package.__all__)
    assert not hasattr(package, "Polcy")
