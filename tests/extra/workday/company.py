"""The company's certificate authority, which signs for every server of the test."""

import ssl
import subprocess
from pathlib import Path

SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# The user's start-up files set these, for the tools that do not read the system's bundle.
VARIABLES = {
    "NODE_EXTRA_CA_CERTS": "$HOME/certs/company.pem",
    "REQUESTS_CA_BUNDLE": SYSTEM_BUNDLE,
    "SSL_CERT_FILE": SYSTEM_BUNDLE,
}


class Authority:
    def __init__(self, folder, hosts):
        folder.mkdir()
        self._folder = folder
        self.certificate = self._issue("company", "keyUsage=critical,keyCertSign")
        self._server = self._issue(
            "server",
            "basicConstraints=critical,CA:FALSE",
            "extendedKeyUsage=serverAuth",
            "subjectAltName=" + ",".join(f"DNS:{host}" for host in hosts),
            signer=self.certificate,
        )
        self.bundle = folder / "bundle.crt"
        """The system's bundle, as `update-ca-certificates` would leave it."""
        self.bundle.write_text(Path(SYSTEM_BUNDLE).read_text() + self.certificate.read_text())

    def _issue(self, name, *extensions, signer=None):
        path = self._folder / f"{name}.pem"
        command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-out", path, "-keyout", path.with_suffix(".key")]
        command += ["-CA", signer, "-CAkey", signer.with_suffix(".key")] if signer else []
        command += [word for each in extensions for word in ("-addext", each)]
        subprocess.run(command, check=True, capture_output=True)
        return path

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._server, self._server.with_suffix(".key"))
        return context
