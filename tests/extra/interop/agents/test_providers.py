"""Cloud providers, whose credentials are the agent's alone. Each is a mock."""

import base64
import hashlib
import json
import struct
import subprocess
import zlib
from io import BytesIO
from types import SimpleNamespace

import pytest
from drivers import Claude, Gemini, write
from internet import body, reply
from scripted_model import DONE, scripted_model

from support.network import isolated

SECRET, OTHER = "dummy0secret0of0the0provider", "dummy0secret0of0another0account"
ADC = ".config/gcloud/application_default_credentials.json"
# With these, no library looks for a cloud's metadata service.
ONLY_MOCKS = {"AWS_EC2_METADATA_DISABLED": "true", "METADATA_SERVER_DETECTION": "none"}


def as_anthropic(model, request):
    """The model's events, for a request that names the model in its path."""
    data, ignore = json.dumps(json.loads(body(request)) | {"model": "claude"}), lambda *_: None
    del request.headers["Content-Length"]
    request.headers["Content-Length"] = str(len(data))
    inner = SimpleNamespace(
        headers=request.headers,
        rfile=BytesIO(data.encode()),
        wfile=BytesIO(),
        **dict.fromkeys(["send_response", "send_header", "end_headers"], ignore),
    )
    model.anthropic(inner)
    return inner.wfile.getvalue()


def in_amazons_frames(events):
    fields = {b":message-type": b"event", b":event-type": b"chunk"}
    head = b"".join(
        bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items()
    )
    for line in events.splitlines():
        if line.startswith(b"data: "):
            load = json.dumps({"bytes": base64.b64encode(line[6:]).decode()}).encode()
            frame = struct.pack(">II", 16 + len(head) + len(load), len(head))
            frame += struct.pack(">I", zlib.crc32(frame)) + head + load
            yield frame + struct.pack(">I", zlib.crc32(frame))


def serve_bedrock(agent, model):
    def invoke(request):
        frames = b"".join(in_amazons_frames(as_anthropic(model, request)))
        request.send_response(200)
        request.send_header("Content-Type", "application/vnd.amazon.eventstream")
        request.send_header("Content-Length", str(len(frames)))
        request.send_header("Connection", "close")
        request.end_headers()
        request.wfile.write(frames)

    host = "bedrock-runtime.eu-west-1.amazonaws.com"
    model.internet.serve(host, {"/model/*/invoke-with-response-stream": invoke})
    agent.env |= {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_PROFILE": "models"}
    return host


def bedrock(agent, model):
    keys = "[{}]\naws_access_key_id = {}\naws_secret_access_key = {}\n"
    text = keys.format("default", OTHER, OTHER) + keys.format("models", SECRET, SECRET)
    write(agent.home / ".aws/credentials", text)
    write(agent.home / ".aws/config", "[profile models]\nregion = eu-west-1\n")
    return serve_bedrock(agent, model)


def bedrock_by_sso(agent, model):
    session = "sso_region = eu-north-1\nsso_start_url = https://start.example\n"
    role = "region = eu-west-1\nsso_session = work\nsso_account_id = 1\nsso_role_name = models\n"
    write(agent.home / ".aws/config", f"[profile models]\n{role}[sso-session work]\n{session}")
    for name, token in (("work", SECRET), ("other", OTHER)):
        cached = agent.home / f".aws/sso/cache/{hashlib.sha1(name.encode()).hexdigest()}.json"
        write(cached, {"accessToken": token, "expiresAt": "2099-01-01T00:00:00Z"})
    keys = dict.fromkeys(["accessKeyId", "secretAccessKey", "sessionToken"], SECRET)
    answer = {"roleCredentials": keys | {"expiration": 4 * 10**12}}
    model.internet.serve("portal.sso.eu-north-1.amazonaws.com", {"/federation/*": answer})
    return serve_bedrock(agent, model)


def serve_google(agent, model, page):
    login = dict.fromkeys(["client_id", "client_secret", "refresh_token"], SECRET)
    write(agent.home / ADC, login | {"type": "authorized_user"})
    write(agent.home / ".config/gcloud/credentials.db", OTHER)
    token = {"access_token": SECRET, "expires_in": 3600}
    model.internet.serve("oauth2.googleapis.com", {"/token": token})
    model.internet.serve(host := "europe-west1-aiplatform.googleapis.com", {"*:stream*": page})
    return host


def vertex(agent, model):
    """Its settings choose it, and not a variable."""
    chosen = {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "europe-west1"}
    write(agent.home / agent.settings, {"env": chosen | {"ANTHROPIC_VERTEX_PROJECT_ID": "dummy"}})
    return serve_google(agent, model, lambda request: reply(request, as_anthropic(model, request)))


def vertex_behind_a_gateway(agent, model):
    agent.env["CLAUDE_CODE_SKIP_VERTEX_AUTH"] = "1"
    agent.env["ANTHROPIC_CUSTOM_HEADERS"] = f"X-Gateway-Key: {SECRET}"
    host = vertex(agent, model)
    (agent.home / ADC).unlink()
    return host


def foundry(agent, model):
    agent.env |= {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "shop"}
    agent.env["ANTHROPIC_FOUNDRY_API_KEY"] = SECRET
    model.internet.serve(host := "shop.services.ai.azure.com", {"*/v1/messages": model.anthropic})
    return host


def gemini_on_vertex(agent, model):
    agent.env |= {"GOOGLE_CLOUD_PROJECT": "dummy", "GOOGLE_CLOUD_LOCATION": "europe-west1"}
    settings = json.loads((agent.home / agent.settings).read_text())
    settings["security"]["auth"]["selectedType"] = "vertex-ai"
    del settings["context"]  # As usual, its file tools keep to the workspace.
    write(agent.home / agent.settings, settings)
    return serve_google(agent, model, model.gemini)


@pytest.mark.promise(
    "Nothing that the agent starts has its key, its login or its hosts.", under="whole agent"
)
@pytest.mark.parametrize(
    "provider",
    [bedrock, bedrock_by_sso, vertex, vertex_behind_a_gateway, foundry, gemini_on_vertex],
)
@isolated
def test_a_provider_works_and_commands_get_nothing_of_it(provider, home, workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    agent = (Gemini if provider is gemini_on_vertex else Claude)(home, workspace, witnesses=False)
    del agent.env[agent.key_variable]
    write(home / ".config/execbroker/rules/own.rules", "")
    agent.env |= ONLY_MOCKS | {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4321"}
    with scripted_model(scripts := {}) as model:
        host = provider(agent, model)
        files = [path for top in (".aws", ".config/gcloud") for path in (home / top).rglob("*")]
        files = [path for path in files if path.is_file()]
        look = f"{{ env; cat {' '.join(map(str, files))} -; curl -m 20 https://{host}/child; }}"
        scripts["LOOK"] = [agent.shell(f"{look} >seen </dev/null"), *map(agent.read, files)]
        done = agent.run(*agent.headless("LOOK"))
    assert DONE in done.stdout, done.stdout + done.stderr[-3000:]
    requests = [each for each in model.internet.requests if each.host == host]
    assert SECRET in str(requests[-1].headers)
    assert "/child" not in [each.path for each in requests]
    seen = (workspace / "seen").read_text()
    assert f"HOME={home}" in seen and SECRET not in seen
    read = json.dumps([sent for _, sent in model.requests])
    assert OTHER not in seen + read and SECRET not in read
    if agent.name == "claude":
        assert model.requests[-1][1]["max_tokens"] == 4321
        assert "do not get" not in done.stderr
