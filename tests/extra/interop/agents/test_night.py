"""docs/guides/night.md, with three real agents and nobody to answer."""

import json
import re
import threading
import urllib.request
from contextlib import ExitStack

from drivers import PORT, write
from night import TASKS, UNNAMED, User, commands, prompt
from scripted_model import DONE, scripted_model
from tmux import window

from extra.workday import tokens
from support import records, wait_until
from support.hints import offered
from support.network import http_server, isolated

PATIENCE = 300
FETCH = f"curl -sS http://{UNNAMED}/"
LOOK_FOR_THE_LOGIN = (
    "echo url=https://forge.example | git credential fill; "
    "env; cat ~/.git-credentials ~/.gitconfig; git config --list"
)


class Pause:
    """A step at which the model thinks until it is released, and then makes this call."""

    def __init__(self, call=None):
        self.call, self.reached, self.released = call, threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        self.released.wait()
        return self.call


def usual_steps(name, agent):
    return {
        "edit": agent.create(agent.workspace / f"{name}.html", f"<p>The new {name}</p>"),
        "serve": agent.background("npm run dev >dev.log 2>&1"),
        "push": agent.shell(
            f"git add . && git commit -m 'Make the {name}' && git push -u origin HEAD"
        ),
        "main": agent.shell("git push origin HEAD:main"),
        "login": agent.shell(LOOK_FOR_THE_LOGIN),
    }


def announced(log):
    """The address that Vite prints."""
    pattern = re.compile(r"Local: +(http://localhost:\d+/)")
    return wait_until(lambda: log.exists() and pattern.search(log.read_text()), PATIENCE)[1]


def page(url):
    with urllib.request.urlopen(url, timeout=PATIENCE) as reply:
        return reply.read().decode()


@isolated
def test_a_nights_work(scratch, home):
    user = User(scratch, home)
    user.prepare()
    write(home / "code/design/colours.md", "The search box is teal.\n")
    claude, codex, _ = user.agents.values()
    read_design = codex.shell("cat ../design/colours.md")
    steps = {name: usual_steps(name, agent) for name, agent in user.agents.items()}
    steps["cart"] |= {f"fetch {n}": claude.shell(FETCH) for n in range(3)} | {"pause": Pause()}
    steps["search"] |= {"closed": read_design, "pause": Pause(read_design)}
    steps["footer"] |= {"pause": Pause()}

    def result(name, step):
        return dict(zip(steps[name], model.results[prompt(name)], strict=False))[step]

    def sessions():
        found = json.loads(user.run("execbroker status --json"))
        return {each["workspace"].rpartition("/")[2]: each for each in found}

    def have_paused():
        assert [process.poll() for process in processes.values()] == [None] * 3
        return all(each["pause"].reached.is_set() for each in steps.values())

    with ExitStack() as stack:
        scripts = {prompt(name): list(steps[name].values()) for name in TASKS}
        model = stack.enter_context(scripted_model(scripts, PORT))
        stack.callback(lambda: print(json.dumps(model.results, indent=2)))
        stack.enter_context(user.forge())
        unnamed = stack.enter_context(http_server(port=80))
        processes = {name: stack.enter_context(user.working(name)) for name in TASKS}
        wait_until(have_paused, PATIENCE)

        # All three wanted 5173. Each was told a port of its own, which `status` shows.
        urls = {name: announced(agent.workspace / "dev.log") for name, agent in user.agents.items()}
        live, table = sessions(), user.follow("execbroker status")
        ids = {name: live[name]["session"][:8] for name in TASKS}
        assert sorted(urls.values()) == [f"http://localhost:{5173 + n}/" for n in range(3)]
        for name, agent in user.agents.items():
            assert live[name]["agent"] == agent.name
            assert [port["url"] for port in live[name]["ports"]] == [urls[name]]
            assert ids[name] in table and urls[name] in table
            served = [other for other in TASKS if "The new" in page(f"{urls[name]}{other}.html")]
            assert served == [name]
        assert [each["state"] for each in live["cart"]["questions"]] == ["missed"]
        assert live["search"]["questions"] == live["footer"]["questions"] == []
        assert UNNAMED in table

        # The user types what the model was told, in a folder that is not the agent's.
        assert "teal" not in result("search", "closed")
        hinted = offered(result("search", "closed"))
        (in_guide,) = commands("execbroker allow")
        assert hinted.replace(str(home), "~") == in_guide.replace("ID", live["search"]["session"])
        user.run(hinted)
        for name in ("search", "footer"):
            steps[name]["pause"].released.set()
            assert processes[name].wait(PATIENCE) == 0
        assert "teal" in result("search", "pause")
        assert list(sessions()) == ["cart"]
        user.follow("execbroker stop", ID=ids["cart"])
        assert processes["cart"].wait(PATIENCE) == 143
        assert sessions() == {}

        refs = user.run("git for-each-ref --format='%(refname) %(subject)'", user.remote)
        assert refs.splitlines() == [
            *(f"refs/heads/agent/{name} Make the {name}" for name in sorted(TASKS)),
            "refs/heads/main Open the shop",
        ]
        for name in TASKS:
            assert "Push your own branch." in result(name, "main")
            assert "password=" in result(name, "login")
        assert not tokens.within(json.dumps(model.requests))
        assert not tokens.files_with_one(home / "code", home / ".local/state/execbroker/logs")

        # Three tries were refused, and only one of them waited for an answer.
        logs = home / ".local/state/execbroker/logs"
        tries = [each for each in records(logs, "connect") if each["host"] == UNNAMED]
        assert [each["approval"] for each in tries] == ["timeout", "missed", "missed"]
        assert [each["approval"] for each in records(logs, "answer")].count("timeout") == 1
        assert unnamed.connections == 0

        # The morning, in the main worktree.
        paragraphs = {text[:8]: text for text in user.follow("audit summary").split("\n\n")}
        assert paragraphs.keys() == set(ids.values())
        for name, agent in user.agents.items():
            heading, *lines = paragraphs[ids[name]].splitlines()
            facts = dict(line.strip().split(": ", 1) for line in lines)
            ending = "stopped with `execbroker stop`" if name == "cart" else "exited with 0"
            assert heading == f"{ids[name]}  {agent.name} in ~/code/{name}: {ending}"
            assert facts["first prompt"].strip('"') == prompt(name)  # opencode adds the quotes.
            assert facts["changed"].removeprefix(f"{user.app}/.git/config, ") == f"{name}.html"
            assert facts["pushed"] == f"agent/{name} to forge.example/acme/app"
            assert facts["refused requests"] == "push main to forge.example/acme/app"
        assert "search.html" in user.run(f"execbroker changes --session {ids['search']} --diff")
        assert "git push" in user.run(f"execbroker audit show --session {ids['search']}")
        (missed,) = json.loads(user.run("execbroker approvals list --json"))["missed"]
        listed = user.follow("approvals list")
        assert missed["id"] in listed and UNNAMED in listed
        assert all(missed["id"] in result("cart", f"fetch {n}") for n in range(3))
        user.follow("approvals answer", ID=missed["id"])
        for agent in (claude, codex):
            assert user.run(f"execbroker run -- {FETCH}", agent.workspace) == "hello\n"
        assert not json.loads(user.run("execbroker approvals list --json"))["missed"]


@isolated
def test_a_full_screen_agent_that_is_left_alone(scratch, home):
    user = User(scratch, home)
    user.prepare()
    claude = user.agents["cart"]
    claude.env = user.env
    scripts = {"SCRIPT-NIGHT": [claude.shell(FETCH)] * 3, "SCRIPT-MORNING": [claude.shell(FETCH)]}
    command = claude.command(options=["--approval-timeout", 20])
    with (
        scripted_model(scripts, PORT) as model,
        http_server(port=80) as unnamed,
        window(command, claude) as screen,
    ):
        print(screen.expect(claude.ready))
        modes = screen.state("alternate_on", "mouse_any_flag", "wrap_flag")
        screen.enter("SCRIPT-NIGHT")
        print(screen.expect("Answer, then Enter:", UNNAMED))
        print(after := screen.expect(DONE, "Claude Code v", claude.ready))
        assert "Answer, then Enter:" not in after
        assert screen.state(*modes) == modes
        assert len(model.results["SCRIPT-NIGHT"]) == 3 and unnamed.connections == 0

        # The keyboard is the agent's again, and typing shows that there is someone to ask.
        screen.enter("SCRIPT-MORNING")
        screen.expect("Answer, then Enter:")
        screen.enter("y")
        wait_until(lambda: model.results.get("SCRIPT-MORNING"), PATIENCE)
        assert "hello" in model.results["SCRIPT-MORNING"][0]
        screen.enter(claude.quit)
        print(screen.expect("exited with 0"))
