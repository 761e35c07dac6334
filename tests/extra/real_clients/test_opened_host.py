"""Each kind of client trusts the broker at an opened host, with no option and no setting."""

import base64
import json
import os
import shutil

import pytest

from support import PYTHON, ROOT, records, require
from support.hosts import traced
from support.network import isolated
from support.opened import REAL, response, site, trusted

TOOLS = ROOT / "build/real_clients"
RULES = 'host("a.example", methods=["GET"])\ncredential("TOKEN", hosts=["a.example"])'
URL = "https://a.example/"
BASIC = "Basic " + base64.b64encode(f"me:{REAL}".encode()).decode()

PYTHON_HEADERS = '{"Authorization": "Bearer " + os.environ["TOKEN"]}'
CRATE = {"name": "sample", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "0" * 64}
WHEEL = "sample-1+hello-py3-none-any.whl"
PAGES = {
    "/": "hello",
    "/info/refs": f"{'1' * 40}\trefs/heads/hello\n",
    "/HEAD": "ref: refs/heads/hello\n",
    "/config.json": '{"dl": "https://a.example/"}',
    "/sa/mp/sample": json.dumps(CRATE | {"vers": "1.0.0+hello"}),
    "/sample/": f'<!DOCTYPE html><a href="/{WHEEL}" data-core-metadata="true">a</a>',
    f"/{WHEEL}.metadata": "Metadata-Version: 2.1\nName: sample\nVersion: 1+hello\n",
}
SOURCES = {
    "get.mjs": f"""const headers = {{authorization: "Bearer " + process.env.TOKEN}};
        console.log(await (await fetch("{URL}", {{headers}})).text());""",
    "get.go": f"""package main
        import ("io"; "net/http"; "os")
        func main() {{
            request, _ := http.NewRequest("GET", "{URL}", nil)
            request.Header.Set("Authorization", "Bearer " + os.Getenv("TOKEN"))
            reply, err := http.DefaultClient.Do(request)
            if err != nil {{ panic(err) }}
            io.Copy(os.Stdout, reply.Body)
        }}""",
    "Get.java": f"""import java.net.http.*;
        class Get {{ public static void main(String[] args) throws Exception {{
            var request = HttpRequest.newBuilder(java.net.URI.create("{URL}"))
                .header("Authorization", "Bearer " + System.getenv("TOKEN")).build();
            var text = HttpResponse.BodyHandlers.ofString();
            System.out.print(HttpClient.newHttpClient().send(request, text).body());
        }} }}""",
    "Cargo.toml": """[package]
        name = "app"
        version = "1.0.0"
        [lib]
        path = "lib.rs"
        [dependencies]
        sample = { version = "1", registry = "own" }""",
}
# Cargo before 1.68, such as Debian 12's, needs the first two for a sparse index.
CARGO = "RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_SPARSE_REGISTRY=true CARGO_HOME=$PWD/cargo "
CARGO += f"CARGO_REGISTRIES_OWN_INDEX=sparse+{URL} cargo generate-lockfile; cat Cargo.lock"


def _get_with(module):
    get = f'{module}.get("{URL}", headers={PYTHON_HEADERS}).text'
    return f"PYTHONPATH=libraries {PYTHON} -c 'import os, {module}; print({get})'"


CLIENTS = {
    "curl": f'curl -fsS -H "Authorization: Bearer $TOKEN" {URL}',
    "urllib": f"""{PYTHON} -c 'import os; from urllib.request import *
print(urlopen(Request("{URL}", headers={PYTHON_HEADERS})).read())'""",
    "httpx": _get_with("httpx"),
    "requests": _get_with("requests"),
    "go": "GOCACHE=$PWD/cache go run get.go",
    "cargo": CARGO,
    "git": f'git -c http.extraHeader="Authorization: Bearer $TOKEN" ls-remote {URL}',
    "uv": f"echo sample | uv pip compile --no-config --no-cache --python {PYTHON} "
    "--index-url https://me:$TOKEN@a.example/ -",
    "node": "node get.mjs",
    "deno": "DENO_NO_UPDATE_CHECK=1 deno run --allow-net --allow-env get.mjs",
    "java": "java -XX:TieredStopAtLevel=1 Get.java",
}
# An ordinary user cannot reach a cargo in root's home. `make test-workday` fetches Bun.
FOLDERS = [str(TOOLS / "bin"), "/usr/bin", *os.get_exec_path(), f"{ROOT}/build/workday/managers"]
if shutil.which("bun", path=os.pathsep.join(FOLDERS)):
    CLIENTS["bun"] = "bun get.mjs"


def _page(got, sock):
    page = PAGES.get(got.target.partition("?")[0].replace("%2B", "+"))
    return (
        response(status=404) if page is None else response(page.encode(), Content_Type="text/html")
    )


@traced
@pytest.mark.parametrize("client", CLIENTS)
@isolated
async def test_a_client_gets_its_page_and_the_server_the_token(
    serve, logs, workspace, outside, client
):
    require((TOOLS / "installed").exists(), "needs the tools of `make test-hosts`")
    os.environ |= {"PATH": os.pathsep.join(FOLDERS), "TOKEN": REAL}
    require(PYTHON in CLIENTS[client] or shutil.which(client), f"{client} is not installed")
    for name, text in SOURCES.items():
        (workspace / name).write_text(text)
    if "PYTHONPATH" in CLIENTS[client]:  # The sandbox cannot see the checkout.
        skipped = shutil.ignore_patterns("bin", "pip", "__pycache__")
        shutil.copytree(TOOLS, workspace / "libraries", ignore=skipped)
    with site(trusted(outside), _page) as server:
        result = await serve(RULES).exec(f"set -e; {CLIENTS[client]}; env", timeout=100)
    assert result.exit_code == 0 and b"hello" in result.stdout, result.output.decode()
    assert REAL.encode() not in result.output
    logged = records(logs, "request")
    assert server.got and [each["action"] for each in logged] == ["allow"] * len(server.got)
    # Debian 12's cargo sends no token to an index. The everyday tasks log in with a later one.
    if client != "cargo":
        sent = {got.headers.get("authorization") for got in server.got}
        assert sent <= {f"Bearer {REAL}", BASIC}, sent
