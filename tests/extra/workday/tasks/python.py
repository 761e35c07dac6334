"""Python: venv, pip, uv, Poetry, tox and pre-commit."""

from ..machine import FETCHED
from .task import area

PROJECT = """[project]
name = "app"
version = "1.0"
requires-python = ">=3.11"
dependencies = ["greet"]
"""
SETUPTOOLS = """[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[tool.setuptools]
py-modules = ["app"]
"""
# Unlike setuptools, this writes nothing beside the source.
POETRY_CORE = """[build-system]
requires = ["poetry-core"]
build-backend = "poetry.core.masonry.api"
"""
APP = {"pyproject.toml": PROJECT + SETUPTOOLS, "app.py": "import greet\ngreet.main()\n"}
POETRY = """[tool.poetry]
package-mode = false
[[tool.poetry.source]]
name = "mirror"
url = "https://python.example/simple/"
"""
HOOKS = """repos:
- repo: https://git.example/hooks.git
  rev: v1.0
  hooks: [{id: greet, verbose: true}]
"""
HOOK_REPOSITORY = """git init -q ../remote/hooks.git; cd ../remote/hooks.git
cp ../../project/{pyproject.toml,app.py} .
echo '[{id: greet, name: greet, entry: greet, language: python}]' >.pre-commit-hooks.yaml
git add .; git commit -qm hooks; git tag v1.0"""
SOCKET_TEST = """import socket
def test_socket_in_a_test_that_has_a_rather_long_name(tmp_path):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(str(tmp_path / "server.sock"))
"""
POOL = """from multiprocessing import Manager, Pool, shared_memory
if __name__ == "__main__":
    with Pool(2) as pool, Manager() as manager:
        print(manager.list(pool.map(abs, [-1, -2])))
    memory = shared_memory.SharedMemory(create=True, size=8)
    memory.unlink()
"""
UV_VENV = "uv venv -q; "
# uv records when it installed from a folder, and RECORD has the hash of that record.
UV = ("*/uv_cache.json", "*/app-1.0.dist-info/RECORD")
SIBLING = """mkdir ../sibling; mv app.py pyproject.toml ../sibling
uv venv -q; pip --python .venv/bin/python install -q -e ../sibling"""
PIPX = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(FETCHED / "wheels")}
PIPX |= {"UV_OFFLINE": "1", "PIPX_DEFAULT_BACKEND": "pip"}

task = area("Python", files=APP)

TASKS = [
    task(
        "pip-install",
        "python3 -m venv .venv",
        ".venv/bin/python -m pip install greet",
        ". .venv/bin/activate; greet; pip freeze; pip uninstall -y greet",
    ),
    task(
        "pip-editable",
        UV_VENV + "pip --python .venv/bin/python install -q -e .; .venv/bin/python -m app",
        noise=r"\S*/pip-build-env-\w+",
    ),
    task(
        "editable-sibling",
        ".venv/bin/python -m app",
        before=SIBLING,
        needs=("--read={HOME}/code/sibling",),
        hint="--read {HOME}/code/sibling,",
    ),
    task(
        "install-a-sibling",
        UV_VENV + "uv pip install -q -e ../sibling; .venv/bin/python -m app",
        before="mkdir ../sibling; mv app.py pyproject.toml ../sibling",
        files=APP | {"pyproject.toml": PROJECT + POETRY_CORE},
        needs=("--read={HOME}/code/sibling",),
        hint="--read {HOME}/code/sibling,",
        unstable=UV,
    ),
    task(
        "pip-first-use",
        "pip install -q --target lib greet; PYTHONPATH=lib python3 app.py",
        caches=False,
    ),
    task("pip-user", "pip install --user greet", "greet; python3 app.py; pip uninstall -y greet"),
    task("uv-tool", "uv tool install greet", "greet; uv tool list; uv tool uninstall greet"),
    # pipx wants root or the user to own each folder above its own, which a user namespace hides.
    task(
        "pipx",
        "PIP_FIND_LINKS=$PWD/wheels pipx install -q wheel",
        "wheel version",
        before=f"cp -r {FETCHED}/wheels .",
        env=PIPX,
        installs="install_python_app pipx",
        offline=True,
        shows="wheel 0.",
    ),
    task("pip-missing-package", "pip download absent", status=1, shows="No matching distribution"),
    task(
        "build-wheel",
        "uv build -q; python3 -m zipfile -l dist/*.whl | cut -d' ' -f1",
        shows="app.py",
        unstable=("/dist/app-*",),
    ),
    task(
        "uv-sync", "uv sync -q", "uv add -q --dev wheel; uv run -q app.py; uv tree -q", unstable=UV
    ),
    task("uv-pip", "uv venv; uv pip install greet; .venv/bin/greet"),
    task(
        "uv-init",
        "uv init -q new; cd new; uv add -q greet; uv run -q greet",
        files={},
        unstable=("*/uv_cache.json", "*/new-*.dist-info/RECORD"),
    ),
    task("uvx", "uvx -q greet", "uvx -q --offline greet"),
    task("uvx-first-use", "uvx -q greet", "uvx -q --offline greet", caches=False),
    task(
        "uv-script",
        "uv run -q job.py",
        files={"job.py": '# /// script\n# dependencies = ["greet"]\n# ///\n' + APP["app.py"]},
    ),
    task(
        "poetry",
        "poetry install",
        "poetry run greet",
        installs="install_python_app poetry",
        files={"pyproject.toml": PROJECT + POETRY},
    ),
    task(
        "tox",
        "tox -q",
        installs="install_python_app tox",
        files=APP | {"tox.ini": "[testenv]\nskip_install = true\ndeps = greet\ncommands = greet\n"},
        unstable=("*.log", *(f"*/{name}-*/RECORD" for name in ("pip", "setuptools", "wheel"))),
    ),
    task(
        "pre-commit",
        "pre-commit install",
        "echo >>app.py; git commit -qam more",
        files=APP | {".pre-commit-config.yaml": HOOKS},
        installs="install_python_app pre-commit",
        before=HOOK_REPOSITORY,
        asks=["change .git/hooks/pre-commit", "host git.example"],
    ),
    task(
        "pytest-socket",
        UV_VENV + "uv pip install -q pytest; .venv/bin/pytest -q",
        files={"test_socket.py": SOCKET_TEST},
        shows="1 passed",
    ),
    task("multiprocessing", "python3 pool.py", files={"pool.py": POOL}, shows="[1, 2]"),
    task(
        "uv-lock",
        "uv lock -q; uv export --no-header --no-emit-project; uv cache clean -q",
        shows="greet==1.0",
    ),
    task("debugger", "python3 -m pdb -c 'p 6 * 7' -c q app.py", shows="42"),
]
