import os
import shutil
from importlib.util import find_spec

import pytest

from execbroker.audit import AuditLog
from support import execbroker, require
from support.logs import Story, incident
from support.traffic import http, push

OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium and find_spec("playwright"), "run `make test-browser`")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Playwright passes --no-sandbox unless told otherwise, and only root needs that.
        yield playwright.chromium.launch(
            executable_path=chromium, args=OFFLINE, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def show(browser, scratch):
    """Open a log's report. The page must log no error and request nothing but itself."""
    out, page, errors, requests = scratch / "out.html", browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def show(log=None):
        assert (
            execbroker("audit", "report", log.path if log else "--all", "-o", out).returncode == 0
        )
        page.goto(out.as_uri())
        return page

    yield show
    page.close()
    assert (errors, requests) == ([], [out.as_uri()])


def add(log, *argv, **fields):
    return log.write("exec", {"program": f"/bin/{argv[0]}", "argv": argv, "action": "run"} | fields)


@pytest.fixture
def log():
    log = AuditLog.create(None)
    make = add(log, "make")
    add(log, "as", parent=add(log, "cc", parent=make))
    allowed = {"decided_by": "person", "approval": "approved", "grant": {"network": True}}
    add(log, "git", "push", parent=make, action="escalate", **allowed)
    add(log, "curl", action="deny", reason="Use the copy.")
    return log


def commands(page):
    return page.locator(".row .command").all_text_contents()


def test_the_page_says_who_allowed_what(show, log):
    log.seal()
    page = show(log)
    assert "verifies: intact" in page.inner_text("#integrity")
    assert page.locator("#counts dd").all_text_contents()[:4] == ["5", "1", "0", "1"]
    assert page.locator("#escalations dd").all_text_contents()[:3] == [
        "person",
        "approved",
        "network",
    ]
    assert "Use the copy." in page.inner_text("#denials")
    page.click("#escalations article button")
    assert page.inner_text("#selected code") == "git push"
    page.click(".lane.deny i[title]")
    assert page.inner_text("#selected code") == "curl"


def test_the_keyboard_searches_moves_and_folds(show, log):
    page = show(log)
    page.keyboard.type("/PUSH\n")
    assert (commands(page), page.inner_text("#selected code")) == (["make", "git push"], "git push")
    page.fill("#search", "")
    for key in ("Home", "ArrowDown", "ArrowLeft"):
        page.press("#tree", key)
    assert commands(page) == ["make", "cc", "git push", "curl"]
    page.select_option("#verdict", "deny")
    assert commands(page) == ["curl"]


def test_arguments_stay_text(show, log):
    text = "</script><img src=x>$style\x1b[2J\n\u202e\udce9"
    add(log, "echo", text, action="deny", reason=text)
    page = show(log)
    escaped = r"</script><img src=x>$style\e[2J\n\u202e\xe9"
    assert commands(page)[-1] == f"echo $'{escaped}'"
    assert escaped in page.locator("#denials dd").all_text_contents()
    assert page.locator("img").count() == 0


def test_a_damaged_log_says_so_and_keeps_its_other_records(show, log):
    log.seal()
    log.path.write_bytes(log.path.read_bytes().replace(b'["cc"]', b"[cc"))
    page = show(log)
    assert "does not verify: tampered" in page.inner_text("#integrity")
    assert "line 3 is damaged" in page.inner_text("#integrity")
    assert sorted(commands(page)) == ["as", "curl", "git push", "make"]


def test_an_empty_log_has_a_page_in_both_themes(show, log):
    log.path.write_bytes(b"")
    page = show(log)
    assert "the file is empty" in page.inner_text("#integrity")
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
    assert len(colours) == 2


def test_a_tree_of_100_000_execs_draws_only_the_rows_in_view(show):
    log = AuditLog.create(None)
    parent = None
    for number in range(100_000):
        seq = add(log, "cc", f"file{number}.c", parent=parent)
        parent = seq if number < 20_000 else parent  # deep, then wide
    page = show(log)
    page.press("#tree", "End")
    assert commands(page)[-1] == "cc file99999.c"
    assert page.locator("*").count() < 1000
    page.fill("#search", "file76543.c")
    page.press("#search", "Enter")
    assert page.inner_text("#matches") == "1 of 100,000 execs"
    assert page.inner_text("[aria-selected=true] .command") == "cc file76543.c"


def test_many_sessions_start_with_their_flags_and_say_where_each_program_ran(show):
    incident()
    Story().end().unlink()
    quiet = Story()
    quiet.run("ls")
    quiet.end()
    page = show()
    assert page.locator("h2").first.inner_text() == "Needs attention"
    assert page.locator("#attention strong").all_text_contents() == [
        "The log is missing",
        "A program ran outside the sandbox",
        "The sandbox wrote a program and then ran it",
        "A connection was refused",
        "A write was refused",
    ]
    assert "2 of 3 logs are intact; 1 missing" in page.inner_text("#integrity")
    git = page.locator("#programs tr", has_text="/usr/bin/git").locator("td")
    assert git.all_text_contents()[3:7] == ["", "", "1", ""]
    assert page.locator("#programs tr", has_text="/srv/app/x").count() == 2  # one for each hash
    assert "2.5 MB" in page.inner_text("#hosts") and "Makefile" in page.inner_text("#files")
    page.locator("#attention li", has_text="paste.example").locator("button").click()
    assert page.inner_text("#selected code") == "connect paste.example:443"
    page.click(f"#sessions button:text('{quiet.log.session[:8]}')")
    assert commands(page) == ["ls"]


def test_pushes_and_refused_requests_have_a_table_and_downloads_do_not(show):
    story = Story()
    git = story.run("git", "push")
    for n in range(100):
        story.request(git, http("GET", f"/{n}"))
    story.request(git, push("agent/fix", login=["TOKEN"]))
    story.request(git, http("PUT", "/<b>"), "deny")
    story.end()
    page = show(story.log)
    assert page.locator("#requests td:first-child").all_text_contents() == [
        "PUT https://api.example/<b>",
        "push agent/fix to forge.example/acme/app",
    ]
    assert "102" in page.inner_text("#counts") and len(commands(page)) == 9
    page.locator("#requests tr", has_text="TOKEN").locator("button").click()
    assert "update refs/heads/agent/fix" in page.inner_text("#selected")
