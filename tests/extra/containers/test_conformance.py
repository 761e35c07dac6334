"""The conformance suite, in a real Podman container."""

import subprocess

import pytest

from execbroker import EscalateServer, Settings
from execbroker.base import locations
from support import execbroker, wait_until
from support.conformance import *  # noqa: F403


def containers():
    listing = subprocess.run(["podman", "ps", "-aq"], capture_output=True, check=True)
    return set(listing.stdout.split())


@pytest.fixture
def backend(image):
    before = containers()
    yield "container"
    wait_until(lambda: containers() <= before)


@pytest.fixture
def config(backend, image, workspace, monkeypatch):
    """Settings that put only the gateway in a container."""
    monkeypatch.chdir(workspace)
    locations.config_dir().mkdir(parents=True)
    path = locations.config_dir() / "config.toml"
    path.write_text(
        f'engine = "podman"\n[surface.gateway]\nsandbox = "container"\nimage = "{image}"\n'
    )
    return path


@pytest.mark.parametrize("surface", ["cli", "gateway", "cron"])
def test_the_gateways_table_puts_only_the_gateway_in_a_container(config, outside, surface):
    (outside / "host").touch()
    command = f"[ -e {outside}/host ] && echo host; [ -e /run/.containerenv ] && echo container; :"
    done = execbroker("run", "--surface", surface, "-c", command)
    assert done.stdout == (b"container\n" if surface == "gateway" else b"host\n"), done.stderr


def test_the_gateways_lifetime_ends_only_the_gateway(config):
    config.write_text(config.read_text() + "lifetime = 3\n")
    settings = Settings.load(config)
    with EscalateServer(settings=settings).start_blocking_session() as local:
        local.exec("echo kept >/tmp/state")
        done = execbroker("run", "--surface", "gateway", "-c", "echo up; sleep 60; echo late")
        assert done.returncode and done.stdout == b"up\n" and b"lifetime" in done.stderr
        assert local.exec("cat /tmp/state").stdout == b"kept\n"


def test_doctor_tries_the_gateways_container(config, image):
    done = execbroker("doctor", "--surface", "gateway")
    assert done.returncode == 0, done.stdout.decode()
    assert f"gateway: gate trace, sandbox container, image {image}" in done.stdout.decode()


def test_doctor_names_an_image_that_cannot_run(config, image):
    subprocess.run(
        ["podman", "import", "-", "localhost/empty"], input=bytes(10240), capture_output=True
    ).check_returncode()
    config.write_text(config.read_text().replace(image, "localhost/empty"))
    done = execbroker("doctor", "--surface", "gateway")
    assert done.returncode == 1 and b"FAIL" in done.stdout and not done.stderr
