"""The pages of each registry: a package named greet, and what `fetch.sh` brought.

A private registry has one package, named inhouse.
"""

import base64
import bz2
import gzip
import hashlib
import io
import json
import platform
import re
import tarfile
import zipfile
from pathlib import Path

from .machine import FETCHED

MAVEN = Path("/usr/share/maven-repo")


def _zip(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return data.getvalue()


def _tar(folder, files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(str(Path(folder, name)))
            entry.size, entry.mode = len(text), 0o755
            archive.addfile(entry, io.BytesIO(text.encode()))
    return gzip.compress(data.getvalue(), mtime=0)


def _wheel(name):
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": "def main():\n    print('hello')\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    return {f"{name}-1.0-py3-none-any.whl": _zip(files)}


def _python_index(wheels):
    for name, data in wheels.items():
        link = f'<a href="../../{name}#sha256={hashlib.sha256(data).hexdigest()}">{name}</a>'
        project = name.partition("-")[0].replace("_", "-").lower()
        yield f"/simple/{project}/", f"<!DOCTYPE html><html><body>{link}</body></html>".encode()
        yield f"/{name}", data


def python():
    wheels = {path.name: path.read_bytes() for path in FETCHED.glob("wheels/*.whl")}
    return _python_index(wheels | _wheel("greet"))


def private_python():
    return _python_index(_wheel("inhouse"))


def _node_package(name):
    manifest = {"name": name, "version": "1.0.0", "bin": {name.rpartition("/")[2]: "index.js"}}
    files = {
        "package.json": json.dumps(manifest),
        "index.js": "#!/usr/bin/env node\nconsole.log('hello')\n",
    }
    return manifest, _tar("package", files)


def _node_registry(host, packages):
    for manifest, data in packages:
        name, version = manifest["name"], manifest["version"]
        path = f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"
        digest = base64.b64encode(hashlib.sha512(data).digest()).decode()
        dist = {"tarball": f"https://{host}{path}", "integrity": f"sha512-{digest}"}
        page = {"name": name, "dist-tags": {"latest": version}}
        page["versions"] = {version: manifest | {"dist": dist}}
        yield f"/{name}", json.dumps(page).encode()
        yield path, data


def node():
    def read(path):
        name = path.stem.replace("+", "/")
        manifest = FETCHED / "npm/node_modules" / name / "package.json"
        return json.loads(manifest.read_text()), path.read_bytes()

    fetched = map(read, FETCHED.glob("tarballs/*"))
    return _node_registry("node.example", [_node_package("greet"), *fetched])


def private_node():
    return _node_registry("private-node.example", [_node_package("@acme/inhouse")])


def _crates(host, name, **settings):
    files = {
        "Cargo.toml": f'[package]\nname = "{name}"\nversion = "1.0.0"\n',
        "src/lib.rs": 'pub fn hello() { println!("hello"); }\n',
        "src/main.rs": f"fn main() {{ {name}::hello(); }}\n",
    }
    crate = _tar(f"{name}-1.0.0", files)
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    entry["cksum"] = hashlib.sha256(crate).hexdigest()
    settings |= {"dl": f"https://{host}/crates", "api": f"https://{host}"}
    yield "/config.json", json.dumps(settings).encode()
    yield f"/{name[:2]}/{name[2:4]}/{name}", json.dumps(entry).encode()
    yield f"/crates/{name}/1.0.0/download", crate


def rust():
    return _crates("rust.example", "greet")


def private_rust():
    return _crates("private-rust.example", "inhouse", **{"auth-required": True})


def go():
    module = "go.example/greet"
    files = {
        "go.mod": f"module {module}\n\ngo 1.19\n",
        "greet.go": 'package greet\n\nconst Hello = "hello"\n',
        "cmd/greet/main.go": 'package main\n\nfunc main() { println("hello") }\n',
    }
    yield f"/{module}/@v/list", b"v1.0.0\n"
    yield f"/{module}/@v/v1.0.0.info", b'{"Version": "v1.0.0"}'
    yield f"/{module}/@v/v1.0.0.mod", files["go.mod"].encode()
    yield f"/{module}/@v/v1.0.0.zip", _zip({f"{module}@v1.0.0/{n}": t for n, t in files.items()})


def java(path):
    """One file of Debian's Maven repository, or its checksum."""
    file = MAVEN / path.removesuffix(".sha1").lstrip("/")
    if not file.is_file():
        return None
    data = file.read_bytes()
    return hashlib.sha1(data).hexdigest().encode() if path.endswith(".sha1") else data


def conda(path):
    """One file of a channel that has what `fetch.sh` brought, and greet."""
    greet = {"name": "greet", "version": "1.0", "build": "0", "build_number": 0, "depends": []}
    greet |= {"subdir": "noarch", "noarch": "generic"}
    program = "#!/bin/sh\necho hello\n"
    entry = {"_path": "bin/greet", "path_type": "hardlink", "size_in_bytes": len(program)}
    entry["sha256"] = hashlib.sha256(program.encode()).hexdigest()
    files = {
        "bin/greet": program,
        "info/index.json": json.dumps(greet),
        "info/paths.json": json.dumps({"paths": [entry], "paths_version": 1}),
    }
    data = bz2.compress(gzip.decompress(_tar("", files)))
    greet |= {"fn": "greet-1.0-0.tar.bz2", "size": len(data), "md5": hashlib.md5(data).hexdigest()}
    greet["sha256"] = hashlib.sha256(data).hexdigest()
    *_, subdir, name = path.split("/")
    if name != "repodata.json":
        file = FETCHED / "channel" / name
        return data if name == greet["fn"] else file.read_bytes() if file.is_file() else None
    page = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}}
    for record in [greet, *map(json.loads, (FETCHED / "channel/records").read_text().splitlines())]:
        if record["subdir"] == subdir:
            kind = "packages.conda" if record["fn"].endswith(".conda") else "packages"
            page[kind][record["fn"]] = {k: record[k] for k in record.keys() - {"url", "channel"}}
    return json.dumps(page).encode()


def runtimes(path):
    """One file of a mirror of Node's releases. Each of them is the system's Node."""
    arch = platform.machine().replace("x86_64", "x64").replace("aarch64", "arm64")
    if path.endswith(".tar.gz"):
        return (FETCHED / "node.tar.gz").read_bytes()
    if path.endswith("/SHASUMS256.txt"):
        digest = hashlib.sha256(runtimes(".tar.gz")).hexdigest()
        return f"{digest}  node-{path.split('/')[-2]}-linux-{arch}.tar.gz\n".encode()
    usual = {"date": "2025-01-01", "files": [f"linux-{arch}"], "lts": False}
    releases = [{"version": version} | usual for version in ("v20.2.0", "v20.1.0")]
    return json.dumps(releases).encode() if path == "/index.json" else None


def maven_plugins():
    """The part of a pom.xml that chooses the versions that Debian has."""
    found = []
    for name in ("resources", "compiler", "surefire", "jar", "install"):
        versions = MAVEN.glob(f"org/apache/maven/plugins/maven-{name}-plugin/*")
        version = max((v.name for v in versions if re.fullmatch(r"\d+\.\d.*", v.name)), default="")
        found.append(
            f"<plugin><artifactId>maven-{name}-plugin</artifactId>"
            f"<version>{version}</version></plugin>"
        )
    return "".join(found)
