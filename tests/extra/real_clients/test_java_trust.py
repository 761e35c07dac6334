"""Java trusts the broker's authority wherever its JDK is, and says nothing about it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import authorities, require
from support.authorities import RULES, both_hosts
from support.hosts import traced
from support.network import certificate, isolated

no_authorities_of_the_machine = authorities.no_authorities_of_the_machine
pytestmark = traced

FETCH = """class Fetch {
    public static void main(String[] hosts) throws Exception {
        for (String host : hosts)
            System.out.write(new java.net.URL("https://" + host).openStream().readAllBytes());
        System.out.flush();
    }
}"""


@pytest.fixture
def company(scratch, workspace):
    require(shutil.which("javac"), "needs a JDK")
    (workspace / "Fetch.java").write_text(FETCH)
    return certificate(scratch, "b.example")


def make_store(path, company, kind, password="changeit"):
    argv = ["keytool", "-importcert", "-noprompt", "-file", company.path, "-keystore", path]
    subprocess.run([*argv, "-storetype", kind, "-storepass", password], check=True)


def copy_jdk(to, company, kind):
    """A JDK whose own store trusts the company alone."""
    source = Path(shutil.which("javac")).resolve().parents[1]
    skipped = shutil.ignore_patterns("jmods", "legal", "man", "docs", "src.zip", "cacerts")
    shutil.copytree(source, to, ignore=skipped, ignore_dangling_symlinks=True)
    make_store(to / "lib/security/cacerts", company, kind)


async def fetched(serve, company, java, hosts="a.example b.example"):
    with both_hosts(company):
        result = await serve(RULES).exec(f"{java} Fetch.java {hosts}", timeout=100)
    assert result.stderr == b""
    return result.stdout.count(b"hello")


@isolated
async def test_the_systems_jdk(serve, company):
    assert await fetched(serve, company, "java", "a.example") == 1


@pytest.mark.parametrize(
    ("place", "kind"), [(".sdkman/candidates/java/17", "PKCS12"), ("tools/jdk", "JKS")]
)
@isolated
async def test_a_jdk_in_the_home_folder_keeps_its_own_roots(serve, company, home, place, kind):
    copy_jdk(home / place, company, kind)
    if "tools" in place:
        os.environ["JAVA_HOME"] = str(home / place)
    assert await fetched(serve, company, home / place / "bin/java") == 2


@isolated
async def test_a_jdk_in_the_workspace_is_reached_through_mavens_options(serve, company, workspace):
    copy_jdk(workspace / "jdk", company, "JKS")
    os.environ["JAVA_HOME"] = str(workspace / "jdk")
    assert await fetched(serve, company, "jdk/bin/java $MAVEN_OPTS") == 2


@pytest.mark.parametrize("kind", ["JKS", "PKCS12"])
@isolated
async def test_a_store_that_the_users_options_name(serve, company, outside, kind):
    make_store(outside / "store", company, kind, "another")
    option = "-Djavax.net.ssl.trustStore"
    os.environ["GRADLE_OPTS"] = f"{option}={outside}/store {option}Password=another"
    java = f"java {option}={outside}/store {option}Password=another {option}Type={kind}"
    assert await fetched(serve, company, java) == 2
