"""The broker's authority, its certificates, and whom the broker trusts for a real server."""

import os
import shutil
import ssl
import subprocess
import time
from contextlib import suppress

import pytest
from cryptography import x509

from execbroker.credentials.authority import server_context, upstream_context
from execbroker.credentials.certificates import roots, store, upstream
from support import authorities
from support.network import certificate

no_authorities_of_the_machine = authorities.no_authorities_of_the_machine


def handshake(client, server, name):
    """The client's end of a connection that was made in memory."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0]


def strict_client():
    client = ssl.create_default_context(cadata=store.authority().certificate.decode())
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    client.set_alpn_protocols(["h2", "http/1.1"])
    return client


def is_trusted(made, *files):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(*made)
    try:
        return bool(handshake(upstream_context(files), server, made.path.stem).getpeercert())
    except ssl.SSLCertVerificationError:
        return False


def hashed_folder(path, made):
    path.mkdir()
    (path / "company.pem").symlink_to(made.path)
    subprocess.run(["openssl", "rehash", path], check=True)
    return str(path)


@pytest.fixture
def new_process(monkeypatch):
    """Returns the authority that a process would have if it started now."""

    def start():
        monkeypatch.setattr(store, "_held", [])
        return store.authority()

    return start


@pytest.mark.parametrize(
    "name", ["a.example", "192.0.2.7", "2001:db8::1", f"{'x' * 63}.{'y' * 63}.example"]
)
def test_a_strict_client_accepts_a_certificate_for_its_own_name_alone(name):
    connection = handshake(strict_client(), server_context((name,)), name)
    assert connection.selected_alpn_protocol() == "http/1.1"
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(strict_client(), server_context((name,)), "other.example")


def test_a_process_that_runs_for_weeks_issues_anew_and_allows_for_a_wrong_clock(monkeypatch):
    first, now = server_context(("a.example",)), time.time()
    assert server_context(("a.example",)) is first
    later = now + 90 * store.DAY
    monkeypatch.setattr(time, "time", lambda: later)
    client = strict_client()
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    der = handshake(client, server_context(("a.example",)), "a.example").getpeercert(True)
    leaf = x509.load_der_x509_certificate(der)
    assert leaf.not_valid_before_utc.timestamp() < later - store.DAY
    assert leaf.not_valid_after_utc.timestamp() > later + store.DAY


def test_the_authority_is_stored_privately_and_renewed_years_before_its_end(
    new_process, monkeypatch
):
    first = new_process()
    assert new_process() == first
    assert store.path().stat().st_mode & 0o777 == 0o600
    later = time.time() + 400 * store.DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert store.authority() == first  # Running sandboxes trust it.
    end = x509.load_pem_x509_certificate(first.certificate).not_valid_after_utc
    assert end.timestamp() > later + 5 * 365 * store.DAY
    assert first != new_process() == new_process()


def _linked(path):
    path.rename(elsewhere := path.with_name("elsewhere"))
    path.symlink_to(elsewhere)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"MI", b"MJ")),
        lambda path: path.chmod(0o644),
        lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
        _linked,
    ],
)
def test_a_damaged_or_exposed_authority_is_replaced(new_process, spoil):
    first = new_process()
    spoil(store.path())
    assert first != new_process() == new_process()


def test_a_store_that_cannot_be_written_costs_only_time(new_process, home):
    (home / ".local").write_text("")
    assert new_process() != new_process()
    name = "unstored.example"
    assert handshake(strict_client(), server_context((name,)), name).getpeercert()


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"])
def test_a_variable_adds_to_the_machines_roots(scratch, monkeypatch, name):
    public, company = certificate(scratch, "a.example"), certificate(scratch, "b.example")
    monkeypatch.setattr(roots, "SYSTEM_BUNDLES", (str(public.path),))
    assert (is_trusted(public), is_trusted(company)) == (True, False)
    monkeypatch.setenv(name, str(company.path))
    assert (is_trusted(public), is_trusted(company)) == (True, True)


def test_folders_and_given_files_count_and_a_damaged_certificate_costs_no_other(
    scratch, monkeypatch
):
    system, named, given = (certificate(scratch, f"{each}.example") for each in "abc")
    monkeypatch.setattr(roots, "SYSTEM_FOLDER", hashed_folder(scratch / "system", system))
    monkeypatch.setenv("SSL_CERT_DIR", f"/missing:{hashed_folder(scratch / 'named', named)}")
    damaged = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    (file := scratch / "given.pem").write_text(f"# é\n{damaged}{given.path.read_text()}")
    assert [is_trusted(each) for each in (system, named, given)] == [True, True, False]
    assert is_trusted(given, str(file), "/missing")


def test_the_broker_does_not_trust_its_own_authority():
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(upstream_context(), server_context(("a.example",)), "a.example")


def test_no_keys_are_logged(scratch, monkeypatch):
    monkeypatch.setenv("SSLKEYLOGFILE", str(scratch / "keys"))
    company = certificate(scratch, "b.example")
    assert is_trusted(company, str(company.path))
    assert server_context(("logged.example",)).keylog_filename is None
    assert not (scratch / "keys").exists()


@pytest.mark.parametrize("gate", ["trace"])
def test_no_file_that_a_sandbox_can_write_vouches_for_a_server(
    make_server, scratch, workspace, monkeypatch
):
    (granted := scratch / "granted").mkdir()
    inside, beyond = certificate(workspace, "a.example"), certificate(scratch, "b.example")
    shutil.copy(beyond.path, granted / "ca.pem")
    (workspace / "link.pem").symlink_to(beyond.path)
    monkeypatch.setenv("SSL_CERT_FILE", str(inside.path))
    monkeypatch.setenv("SSL_CERT_DIR", hashed_folder(scratch / "folder", inside))
    monkeypatch.setenv("PIP_CERT", str(workspace / "link.pem"))
    assert is_trusted(inside) and is_trusted(beyond)
    rules = f'rule(["make"], action="escalate", grant=grant(write=["{granted}"]))'
    assert make_server(rules).exec_blocking("true").exit_code == 0
    assert not is_trusted(inside, str(inside.path))
    assert not is_trusted(beyond, str(granted / "ca.pem"))
    assert upstream.passed_over() == [str(inside.path), str(workspace / "link.pem")]
