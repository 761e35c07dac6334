"""Each vendor's login service, for `internet.py`. A refresh token works only once."""

import base64
import json
import threading
import time
from urllib.parse import parse_qsl

from drivers import write
from internet import body, reply
from scripted_model import DONE

CODE = "dummy-code"
_HOUR = 3600


def _jwt(claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "dummy"))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def _stream(request, *events):
    reply(request, "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())


class Account:
    """The tokens of generation 0 have expired. Each refresh or login begins the next."""

    refusal = {"error": "invalid_grant"}, 400

    def __init__(self, agent, model):
        self.agent, self.file = agent, agent.home / agent.login
        self.generation = self.refused = 0
        self.on_request = self.on_refresh = lambda: None
        """These are called before a token is checked, and after one is spent."""
        self._lock, self._born = threading.Lock(), int(time.time())
        agent.env.pop(agent.key_variable, None)
        self.serve(model, model.internet.serve)

    def expiry(self, generation):
        return self._born + (8 * _HOUR if generation else -_HOUR)

    def access(self, generation):
        return f"sk-ant-oat01-dummy-access-{generation}"

    def refresh(self, generation):
        return f"dummy-refresh-{generation}"

    def log_in(self, generation=0):
        write(self.file, self.stored(generation))

    def is_saved(self):
        """Whether the user's own file has the tokens that work."""
        text = self.file.read_text() if self.file.exists() else ""
        return self.refresh(self.generation) in text and self.access(self.generation) in text

    def tokens(self, generation):
        pair = {"access_token": self.access(generation), "refresh_token": self.refresh(generation)}
        return pair | {"token_type": "Bearer", "expires_in": 8 * _HOUR}

    def token(self, request):
        text = body(request).decode()
        given = json.loads(text) if text.startswith("{") else dict(parse_qsl(text))
        if "exchange" in given["grant_type"]:
            return reply(request, {"error": "no API key for this account"}, 400)
        self.on_request()
        with self._lock:
            works = given.get("code") == CODE
            works |= given.get("refresh_token") == self.refresh(self.generation)
            self.generation += works
            self.refused += not works
            generation = self.generation
        if not works:
            time.sleep(1)  # By now, the winner has saved its login.
            return reply(request, *self.refusal)
        self.on_refresh()
        reply(request, self.tokens(generation))

    def guarded(self, page):
        def answer(request):
            given = request.headers["Authorization"]
            if self.generation and given == f"Bearer {self.access(self.generation)}":
                return page(request)
            body(request)
            reply(request, {"error": {"type": "authentication_error", "message": "expired"}}, 401)

        return answer


class ClaudeAccount(Account):
    host = "platform.claude.com"
    scopes = ("user:inference", "user:profile", "user:sessions:claude_code", "user:mcp_servers")

    def serve(self, model, serve):
        write(self.agent.home / self.agent.settings, {})  # Its own sandbox is off outside too.
        account = {"uuid": "dummy-user", "email": "me@mail.example", "display_name": "Me"}
        team = {"uuid": "dummy-team", "organization_type": "claude_max"}
        serve("platform.claude.com", {"/v1/oauth/token": self.token, "/v1/oauth/hello": {}})
        pages = {"/api/oauth/profile": {"account": account, "organization": team}, "/api/hello": {}}
        serve("api.anthropic.com", pages | {"/v1/messages": self.guarded(model.anthropic)})

    def tokens(self, generation):
        return super().tokens(generation) | {"scope": " ".join(self.scopes)}

    def stored(self, generation):
        login = {"accessToken": self.access(generation), "refreshToken": self.refresh(generation)}
        login |= {"expiresAt": self.expiry(generation) * 1000, "scopes": self.scopes}
        return {"claudeAiOauth": login | {"subscriptionType": "max"}}


class CodexAccount(Account):
    host = "auth.openai.com"
    refusal = {"error": {"code": "refresh_token_reused"}}, 401

    def serve(self, model, serve):
        serve("auth.openai.com", {"/oauth/token": self.token, "/oauth/revoke": {}})
        routing = ("workspace_backend_origin", "account_routing_override")
        accounts = [{"id": "dummy-account"} | dict.fromkeys(routing, "NO_CONSTRAINT")]
        serve("chatgpt.com", {"/backend-api/wham/accounts/check": {"accounts": accounts}})
        serve("chatgpt.com", {"/backend-api/codex/responses": self.guarded(self.respond)})

    def respond(self, request):
        """A subscriber's requests are compressed, so this reads none."""
        if request.headers["Upgrade"]:
            return request.send_error(426)
        body(request)
        item = {"type": "message", "id": "text", "role": "assistant", "content": []}
        whole = item | {"content": [{"type": "output_text", "text": DONE}]}
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        events = {
            "output_item.added": {"output_index": 0, "item": item},
            "output_text.delta": {"item_id": "text", "delta": DONE},
            "output_item.done": {"output_index": 0, "item": whole},
            "completed": {"response": {"id": "answer", "usage": usage}},
        }
        _stream(request, *({"type": f"response.{name}"} | rest for name, rest in events.items()))

    def access(self, generation):
        plan = {"chatgpt_plan_type": "pro", "chatgpt_account_id": "dummy-account"}
        claims = {"email": "me@mail.example", "https://api.openai.com/auth": plan}
        return _jwt(claims | {"exp": self.expiry(generation), "jti": str(generation)})

    def tokens(self, generation):
        return super().tokens(generation) | {"id_token": self.access(generation)}

    def stored(self, generation):
        tokens = self.tokens(generation) | {"account_id": "dummy-account"}
        return {"auth_mode": "chatgpt", "tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"}


class OpencodeAccount(CodexAccount):
    """It uses a ChatGPT subscription."""

    def serve(self, model, serve):
        super().serve(model, serve)
        schema = {"$schema": "https://opencode.ai/config.json"}
        write(self.agent.home / self.agent.settings, {"model": "openai/gpt-5.5", **schema})

    def stored(self, generation):
        login = {"access": self.access(generation), "refresh": self.refresh(generation)}
        return {"openai": login | {"type": "oauth", "expires": self.expiry(generation) * 1000}}


class GeminiAccount(Account):
    """Google's refresh tokens work again and again."""

    host = "oauth2.googleapis.com"

    def serve(self, model, serve):
        settings = {"security": {"auth": {"selectedType": "oauth-personal"}}}
        write(
            self.agent.home / self.agent.settings, settings | {"model": {"name": "gemini-2.5-pro"}}
        )
        serve(self.host, {"/token": self.token, "/tokeninfo": {"expires_in": _HOUR, "scope": ""}})
        serve("www.googleapis.com", {"/oauth2/v2/userinfo": {"email": "me@mail.example"}})
        tier = {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "dummy"}
        pages = {"*:loadCodeAssist": tier, "*:streamGenerateContent": self.guarded(self.generate)}
        serve("cloudcode-pa.googleapis.com", {"/v1internal:*": {}})
        serve("cloudcode-pa.googleapis.com", pages)

    def generate(self, request):
        body(request)
        candidate = {
            "content": {"role": "model", "parts": [{"text": DONE}]},
            "finishReason": "STOP",
        }
        _stream(request, {"response": {"candidates": [candidate]}})

    def refresh(self, generation):
        return "dummy-refresh"

    def access(self, generation):
        return f"dummy-access-{min(generation, 1)}"

    def stored(self, generation):
        return self.tokens(generation) | {"expiry_date": self.expiry(generation) * 1000}
