"""A container trusts the broker's authority besides its image's own, on a real Podman."""

import subprocess

import pytest

from execbroker import EscalateServer, Policy, Settings
from execbroker.credentials.certificates import java, store
from support import authorities
from support.network import certificate

no_authorities_of_the_machine = authorities.no_authorities_of_the_machine

ISSUERS = """python3 -c 'import ssl, sys
for path in sys.argv[1:]:
    found = ssl.create_default_context(cafile=path).get_ca_certs()
    names = {each["subject"][-1][0][1].split()[0] for each in found}
    print(*sorted(names & {"execbroker", "b.example", "c.example"}))'"""


def run(image, scratch, workspace, command):
    (config := scratch / "config.toml").write_text(
        f'sandbox = "container"\nimage = "{image}"\nengine = "podman"\n'
    )
    policy, settings = Policy.parse(authorities.RULES), Settings.load(config)
    result = EscalateServer(policy, workspace=workspace, settings=settings).exec_blocking(command)
    assert result.exit_code == 0, result.output.decode()
    return result.stdout


@pytest.fixture
def company_image(image, scratch):
    """Its bundle is behind a link, and its own variable names another."""
    (files := scratch / "context/files/etc").mkdir(parents=True)
    for name in ("ssl/certs/java", "company"):
        (files / name).mkdir(parents=True)
    own = certificate(files / "company", "b.example").path.read_bytes()
    certificate(files / "company", "c.example")
    (files / "ssl/certs/ca-certificates.crt").symlink_to("/etc/company/b.example.pem")
    (files / "ssl/certs/java/cacerts").write_bytes(java.new_store([own]))
    (scratch / "context/Containerfile").write_text(
        f"FROM {image}\nCOPY files /\nENV NODE_EXTRA_CA_CERTS=/etc/company/c.example.pem\n"
    )
    name = "localhost/execbroker-company:latest"
    subprocess.run(["podman", "build", "-q", "-t", name, scratch / "context"], check=True)
    return name


def test_the_images_own_authorities_stay(company_image, scratch, workspace):
    files = "/etc/ssl/certs/ca-certificates.crt $SSL_CERT_FILE $NODE_EXTRA_CA_CERTS"
    assert run(company_image, scratch, workspace, f"{ISSUERS} {files}").decode().splitlines() == [
        *["b.example execbroker"] * 2,
        "c.example execbroker",
    ]
    cacerts = run(company_image, scratch, workspace, "cat /etc/ssl/certs/java/cacerts")
    own = (scratch / "context/files/etc/company/b.example.pem").read_bytes()
    assert cacerts == java.new_store([own, store.authority().certificate])


def test_an_image_with_no_bundle_gets_the_machines(image, scratch, workspace, monkeypatch):
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(certificate(scratch, "b.example").path))
    files = "$SSL_CERT_FILE $GIT_SSL_CAINFO $NODE_EXTRA_CA_CERTS"
    command = f"{ISSUERS} {files}; grep -c BEGIN $SSL_CERT_FILE"
    *issuers, count = run(image, scratch, workspace, command).decode().splitlines()
    assert issuers == ["b.example execbroker"] * 3
    assert int(count) > 20
