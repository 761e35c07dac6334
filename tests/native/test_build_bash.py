"""`build-bash` and `find_bash`, on a tiny source that takes the real patch and builds at once."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from execbroker import bash
from execbroker.bash import build, find_bash, source
from execbroker.bash.build import build_bash
from execbroker.errors import BrokerError
from support import ROOT, require, script

PATCH = ROOT / "patches" / bash.PATCH_NAME
MAKEFILE = """\
bash: execute_cmd.c shell.c
\tcat $^ >$@; chmod +x $@
recho zecho printenv xcase:
\ttouch $@
"""


@pytest.fixture(autouse=True)
def isolated(scratch, monkeypatch):
    """No setting of the user's, and nothing to download from but what a test sets up."""
    for name in ("BASH_SRC", "EXECBROKER_BASH", "CC"):
        monkeypatch.delenv(name, raising=False)
    (scratch / "apt").mkdir()
    (scratch / "apt.conf").write_text(
        f'Dir::Etc::sourcelist "{scratch}/sources.list"; Dir::Etc::sourceparts "{scratch}/apt";\n'
        f'APT::Update::Post-Invoke {{"touch {scratch}/hook-ran";}};\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(scratch / "apt.conf"))
    monkeypatch.setattr(source, "REPOSITORIES", (str(scratch / "no-repository"),))


@pytest.fixture
def tree(scratch):
    path = scratch / "bash-5.3"
    script(path / "configure", f"echo >>{scratch}/builds; cp Makefile.in Makefile")
    (path / "Makefile.in").write_text(MAKEFILE)
    script(path / "tests" / "run-one", "")
    # Each file is just the lines that the patch expects to find.
    for part in PATCH.read_text().split("\n+++ b/")[1:]:
        name, *lines = part.split("\ndiff --git")[0].splitlines()
        old = [line[1:] for line in lines if line[:1] in (" ", "-")]
        (path / name).write_text("\n".join(["first", *old, "last", ""]))
    return path


@pytest.fixture
def output(scratch):
    return scratch / "out put" / "bash"


@pytest.fixture
def builds(scratch):
    return lambda: len((scratch / "builds").read_text())


def snapshot(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def pack(tree, path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(tree, tree.name)
    return path


def command(*args):
    argv = [sys.executable, "-m", "execbroker", "build-bash", *args]
    done = subprocess.run(argv, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def test_a_folder_is_built_and_left_unchanged(tree, output, scratch):
    (tree / "shell.c").rename(scratch / "linked.c")
    (tree / "shell.c").symlink_to(scratch / "linked.c")
    (tree / "execute_cmd.c").chmod(0o444)
    script(tree / "bash", "left by an earlier build")
    before = snapshot(tree)
    build_bash(output, tree)
    assert bash.is_patched(output)
    assert snapshot(tree) == before
    assert sorted(os.listdir(output.parent)) == [".bash.stamp", "bash"]


def test_a_tarball_is_built(tree, output, scratch):
    build_bash(output, pack(tree, scratch / "bash.tar.gz"))
    assert bash.is_patched(output)


def test_builders_that_start_together_build_once(tree, output, builds):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: build_bash(output, tree), range(3)))
    assert builds() == 1


@pytest.mark.parametrize("changed", ["nothing", "source", "patch", "output"])
def test_only_a_change_causes_a_second_build(tree, output, builds, scratch, monkeypatch, changed):
    patch = scratch / "patch"
    shutil.copy(PATCH, patch)
    monkeypatch.setattr(build, "patch_file", lambda: patch)
    build_bash(output, tree)
    if path := {"source": tree / "shell.c", "patch": patch, "output": output}.get(changed):
        path.write_text("changed\n" + path.read_text())
    build_bash(output, tree)
    assert builds() == (1 if changed == "nothing" else 2)


def test_a_failed_build_says_why_and_keeps_the_old_shell(tree, output):
    build_bash(output, tree)
    before = snapshot(output.parent)
    script(tree / "configure", "echo no acceptable compiler; exit 3")
    with pytest.raises(BrokerError, match=r"status 3\n  no acceptable compiler"):
        build_bash(output, tree)
    assert snapshot(output.parent) == before


def test_the_cause_is_shown_when_other_jobs_print_on_after_it(tree, output):
    (tree / "Makefile.in").write_text(
        "bash:\n\t@echo 'tparam.c:9: error: no write'; seq 99; false\n"
    )
    with pytest.raises(BrokerError, match=r"(?s)tparam.c:9: error: no write.*\n  99\n"):
        build_bash(output, tree)


def test_a_compiler_with_the_defaults_of_gcc_15_builds_old_c(tree, output, scratch, monkeypatch):
    """The stub gives the machine's compiler those defaults. The source has bash's two faults."""
    strict = 'exec cc -std=gnu2x -Werror=implicit-function-declaration "$@"'
    monkeypatch.setenv("CC", str(script(scratch / "gcc-15", strict)))
    (tree / "old.c").write_text(
        '_Static_assert(__STDC_VERSION__ <= 201710L, "not C23");\n'
        'int main(void) { return write(2, "", 0); }\n'
    )
    configure = 'for word; do case $word in CC=*) export "$word"; esac; done; $CC -c old.c'
    script(tree / "configure", f"{configure} && cp Makefile.in Makefile")
    assert subprocess.run(["./configure"], cwd=tree, capture_output=True).returncode
    build_bash(output, tree)
    assert bash.is_patched(output)


def test_a_source_that_does_not_compile_gives_way_to_the_next(tree, output, scratch, monkeypatch):
    broken = shutil.copytree(tree, scratch / "broken")
    script(broken / "configure", f"touch {scratch}/tried; exit 1")
    monkeypatch.setattr(source, "from_distribution", lambda work: source.from_path(broken, work))
    monkeypatch.setattr(source, "from_git", lambda work: source.from_path(tree, work))
    build_bash(output)
    assert bash.is_patched(output) and (scratch / "tried").exists()


def test_a_build_without_the_gate_is_not_installed(tree, output):
    (tree / "Makefile.in").write_text("bash:\n\ttouch bash\n")
    with pytest.raises(BrokerError, match="lacks the gate"):
        build_bash(output, tree)
    assert not output.exists()


def test_a_checkout_also_gets_the_suite_and_an_unpatched_shell(tree, scratch, monkeypatch):
    shutil.copytree(PATCH.parent, scratch / "patches")
    monkeypatch.setattr(build, "checkout", lambda: scratch)
    build_bash(scratch / "build" / "bash", tree)
    kept = scratch / "build" / "bash-source"
    assert bash.is_patched(scratch / "build" / "bash")
    assert not bash.is_patched(kept / "unpatched" / "bash")
    assert {"run-one", "recho"} <= set(os.listdir(kept / "tests"))


def test_bad_paths_are_named(tree, output, scratch):
    (scratch / "junk").write_text("junk" * 500)
    for target, origin, message in [
        (output, scratch / "missing", "missing does not exist"),
        (output, tree / "tests", "tests is not bash's source"),
        (output, pack(tree / "tests", scratch / "other.tgz"), "other.tgz is not bash's source"),
        (output, scratch / "junk", "tar .* failed"),
        (scratch, tree, "is not a file"),
        (tree / "bash", tree, "part of the source"),
        (scratch / "junk" / "bash", tree, "cannot build bash: .*junk"),
    ]:
        with pytest.raises(BrokerError, match=message):
            build_bash(target, origin)


def test_a_source_that_the_patch_does_not_fit_is_refused(tree, output):
    (tree / "shell.c").write_text("another version\n")
    with pytest.raises(BrokerError, match=r"needs an unpatched bash 5\.2 or 5\.3"):
        build_bash(output, tree)


def test_missing_tools_are_named_with_the_command_for_them(tree, output, scratch, monkeypatch):
    for name in ("apt-get", "patch"):
        script(scratch / "bin" / name, "exit 1")
    monkeypatch.setenv("PATH", str(scratch / "bin"))
    message = r"needs cc, make: run `(sudo )?apt-get install gcc libc6-dev make`"
    with pytest.raises(BrokerError, match=message):
        build_bash(output, tree)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("sources.list", "deb [trusted=yes] file:{0}/none ./\ndeb [trusted=yes] file:{0}/repo ./"),
        (
            "apt/main.sources",
            "Types: deb\nURIs: file:{0}/none file:{0}/repo\nSuites: ./\nTrusted: yes",
        ),
    ],
    ids=["one-line", "deb822"],
)
def test_the_source_package_is_fetched_though_another_repository_fails(
    tree, output, scratch, name, entry
):
    require(shutil.which("apt-get") and shutil.which("dpkg-source"), "needs apt and dpkg-dev")
    repo = scratch / "repo"
    repo.mkdir()
    scratch.chmod(0o755)

    def stanza(*files):
        text = "Format: 1.0\nVersion: 5.3\n"
        for field, digest in (("Files", hashlib.md5), ("Checksums-Sha256", hashlib.sha256)):
            text += f"{field}:\n"
            for file in files:
                data = file.read_bytes()
                text += f" {digest(data).hexdigest()} {len(data)} {file.name}\n"
        return text

    tarball = pack(tree, repo / "bash_5.3.tar.gz")
    (repo / "bash_5.3.dsc").write_text("Source: bash\n" + stanza(tarball))
    (repo / "Sources").write_text("Package: bash\n" + stanza(tarball, repo / "bash_5.3.dsc"))
    (scratch / name).write_text(entry.format(scratch) + "\n")
    build_bash(output)
    assert bash.is_patched(output)
    assert not (scratch / "hook-ran").exists()
    assert (scratch / name).read_text() == entry.format(scratch) + "\n"


def test_with_no_source_package_the_pinned_commit_is_fetched(tree, output, monkeypatch):
    def git(*args):
        identity = ["-c", "user.name=T", "-c", "user.email=t@example.invalid"]
        return subprocess.check_output(["git", *identity, *args], cwd=tree, text=True).strip()

    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "pinned")
    monkeypatch.setattr(source, "PINNED_COMMIT", git("rev-parse", "HEAD"))
    monkeypatch.setattr(source, "REPOSITORIES", (*source.REPOSITORIES, str(tree)))
    git("rm", "-q", "shell.c")
    git("commit", "-qm", "later")
    build_bash(output)
    assert bash.is_patched(output)


def test_with_no_source_at_all_each_attempt_is_reported(output):
    with pytest.raises(BrokerError, match=r"(?s)BASH_SRC.*source package: .*pinned commit: "):
        build_bash(output)


def test_the_command_is_silent_and_its_shell_is_found(tree, home, monkeypatch):
    monkeypatch.setenv("BASH_SRC", str(tree))
    monkeypatch.setattr(bash, "checkout", lambda: None)
    assert command() == (0, "", "")
    assert find_bash() == str(home / ".local/share/execbroker/bash")


def test_the_flag_beats_the_variable_and_a_failure_is_status_125(tree, scratch, monkeypatch):
    monkeypatch.setenv("BASH_SRC", str(tree))
    missing = scratch / "missing"
    assert command("--source", missing) == (125, "", f"execbroker: {missing} does not exist\n")


def test_the_variable_beats_the_checkout_which_beats_the_default(tree, scratch, monkeypatch):
    monkeypatch.setattr(bash, "checkout", lambda: scratch)
    with pytest.raises(BrokerError, match="`execbroker build-bash`"):
        find_bash()
    for path in (bash.default_output(), scratch / "build" / "bash"):
        build_bash(path, tree)
        assert find_bash() == str(path)
    shutil.copy(path, scratch / "named")
    monkeypatch.chdir(scratch)
    monkeypatch.setenv("EXECBROKER_BASH", "named")
    assert find_bash() == str(scratch / "named")


@pytest.mark.parametrize("named", ["/bin/bash", "{}/missing", "{}", "{}/fifo"])
def test_a_named_shell_without_the_gate_is_refused(scratch, monkeypatch, named):
    os.mkfifo(scratch / "fifo", 0o755)
    monkeypatch.setenv("EXECBROKER_BASH", named.format(scratch))
    with pytest.raises(BrokerError, match=r"EXECBROKER_BASH: .* is not .*execbroker build-bash"):
        find_bash()


def test_the_real_shell_is_told_from_its_unpatched_twin():
    twin = ROOT / "build" / "bash-source" / "unpatched" / "bash"
    require(twin.exists(), "run `make bash`")
    assert bash.is_patched(ROOT / "build" / "bash")
    assert not bash.is_patched(twin)
