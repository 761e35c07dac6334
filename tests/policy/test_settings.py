"""Settings load exactly, or stop the start with the file, the line and a hint."""

import msgspec
import pytest

from execbroker import BrokerError, EscalateServer, Settings, SettingsError
from execbroker.base import locations
from support import execbroker, records

FULL = """gate = "shell"
sandbox = "none"
[env]
passthrough = [
  "A_KEY",  # one
  "B_*",
]
[surface.gateway]
sandbox = "bwrap"
[surface.cron.env]
passthrough = []
"""


@pytest.fixture(autouse=True)
def in_workspace(workspace, monkeypatch):
    monkeypatch.chdir(workspace)


@pytest.fixture
def config():
    locations.config_dir().mkdir(parents=True)
    return locations.config_dir() / "config.toml"


@pytest.mark.parametrize(
    ("surface", "expected"),
    [
        ("cli", ("shell", "none", ("A_KEY", "B_*"))),
        ("gateway", ("shell", "bwrap", ("A_KEY", "B_*"))),
        ("cron", ("shell", "none", ())),
    ],
)
def test_a_surface_overrides_only_the_keys_that_it_gives(surface, expected):
    settings = Settings.parse(FULL).for_surface(surface)
    assert (settings.gate, settings.sandbox, settings.env.passthrough) == expected


def test_an_empty_table_overrides_nothing():
    settings = Settings.parse('env.passthrough = ["A"]\n[surface.cli.env]')
    assert settings.for_surface("cli").env.passthrough == ("A",)


def test_no_file_and_an_empty_one_give_the_defaults():
    assert Settings.load_user() == Settings.parse("") == Settings()


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_make_no_difference(config, mark, end):
    config.write_bytes((mark + FULL.replace("\n", end)).encode())
    loaded = Settings.load_user()
    assert loaded.files == loaded.for_surface("cron").files == (str(config),)
    assert msgspec.structs.replace(loaded, _files=()) == Settings.parse(FULL)


@pytest.mark.parametrize(
    ("content", "line", "hint"),
    [
        (b'\nsandbx = "none"', 2, "did you mean 'sandbox'?"),
        (b'sandbox = "jail"', 1, "choose from auto, bwrap"),
        (b"gate = true", 1, "choose from auto, trace, shell"),
        (b'files = ["x"]', 1, "unknown key 'files'"),
        (b'_files = ["x"]', 1, "unknown key '_files'"),
        (b'[env]\npassthrough = [\n"gate",\n]\n\ngate = "shell"', 6, "above the first [table]"),
        (b"passthrough = []", 1, "belongs under [env]"),
        (b"[surface.cron]\npassthrough = []", 2, "belongs under [surface.cron.env]"),
        (b"# env\n[evn]\npassthrough = []", 2, "did you mean 'env'?"),
        (b'[env]\npassthrough = "A"', 2, "a list of names or globs"),
        (b'[env]\npassthrough = [\n"A=1"]', 2, "a list of names or globs"),
        (b"env = 1", 1, "must be a table"),
        (b"[[env]]", 1, "must be a table"),
        (b'surface = "cron"', 1, "--surface"),
        (b"\n[surface.gatway]", 2, "did you mean 'gateway'?"),
        (b'gate = "auto"\n[surface.cron]\r\ngate = "trce"', 3, "did you mean 'trace'?"),
        (b"[surface.cron.surface.cli]", 1, "unknown key 'surface'"),
        (b"\ngate = auto\n", 2, "straight quotes"),
        (b'gate = "auto"\ngate = "auto"\n', 2, "once"),
        (b"[env]\npassthrough = [\n", 2, "close each bracket"),
        (b"\n# caf\xe9", 2, "UTF-8"),
        ("gate".encode("utf-16"), 1, "UTF-16"),
        (b'"\\u001b[2J" = 1', 1, "unknown key"),
    ],
)
def test_a_bad_file_is_cited_with_its_line_and_a_hint(config, content, line, hint):
    config.write_bytes(content)
    with pytest.raises(SettingsError) as caught:
        Settings.load_user()
    said = str(caught.value)
    assert said.startswith(f"{config}:{line}: ") and hint in said and "\x1b" not in said


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.write_text("#" * 70_000), "at most 64 KiB"),
        (lambda path: path.write_text("a = " + "[" * 9000), "nested|not TOML"),
    ],
)
def test_a_file_that_cannot_be_read_does_not_pass_for_the_defaults(config, make, cause):
    make(config)
    with pytest.raises(SettingsError, match=cause):
        Settings.load_user()


@pytest.mark.parametrize("options", [{"surface": "web"}, {"settings": "config.toml"}])
def test_a_server_refuses_what_is_not_a_surface_or_settings(options):
    with pytest.raises(BrokerError, match=r"cli, gateway, cron|Settings\.load"):
        EscalateServer(**options)


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_bad_file_stops_the_start(config, workspace, command):
    config.write_text("\nsandbx = 1")
    done = execbroker(command, "--", "touch", "marker")
    assert done.returncode == 125 and done.stderr.startswith(f"execbroker: {config}:2: ".encode())
    assert not (workspace / "marker").exists()


@pytest.mark.heavy_after(2)
@pytest.mark.parametrize(
    ("flags", "used"),
    [
        ([], "shell"),
        (["--surface=cron"], "trace"),
        (["--gate=auto"], "trace"),
        (["--surface=cron", "--gate=shell"], "shell"),
        (["--config=/dev/null"], "trace"),
    ],
)
def test_flags_override_the_surface_which_overrides_the_rest(config, logs, flags, used):
    config.write_text('gate = "shell"\nsurface.cron.gate = "trace"')
    assert execbroker("run", "--audit", logs, *flags, "--", "/bin/true").returncode == 0
    assert {record["gate"] for record in records(logs, "exec")} == {used}
    assert f'"{used}"'.encode() in execbroker("check", "--json", *flags, "--", "true").stdout


def test_the_library_reads_the_users_settings_only_if_given_them(config, outside):
    config.write_text('sandbox = "none"')
    EscalateServer().exec_blocking(f"touch {outside}/a")
    EscalateServer(settings=Settings.load_user()).exec_blocking(f"touch {outside}/b")
    assert [path.name for path in outside.iterdir()] == ["b"]


def test_a_file_in_the_workspace_is_loaded_only_by_name_and_is_then_read_only(workspace):
    (workspace / "config.toml").write_text("not settings")
    assert execbroker("run", "-c", ": >config.toml").returncode == 0
    done = execbroker("run", "--config", "config.toml", "-c", "echo ran; echo x >config.toml")
    assert (done.stdout, (workspace / "config.toml").read_text()) == (b"ran\n", "")


def test_container_keys_under_one_surface_leave_the_others_alone():
    settings = Settings.parse(
        'lifetime = 60\n[surface.gateway]\nsandbox = "container"\nimage = "a/b:1"\n'
        'lifetime = 0.5\nengine = "podman"\n[surface.cron]\nlifetime = 0'
    )
    found = [settings.for_surface(name) for name in ("cli", "gateway", "cron")]
    assert [(each.sandbox, each.image, each.lifetime, each.engine) for each in found] == [
        ("auto", "", 60, "auto"),
        ("container", "a/b:1", 0.5, "podman"),
        ("auto", "", 0, "auto"),
    ]


@pytest.mark.parametrize(
    ("entry", "hint"),
    [
        ('sandbox = "docker"', "choose from auto, bwrap, landlock, container, none"),
        ('engine = "lxc"', "choose from auto, docker, podman"),
        *((f"image = {bad}", "name of an image") for bad in ('"--rm"', '"a b"', '"a\\n"', "3")),
        *((f"lifetime = {bad}", "seconds") for bad in ("-1", "nan", "inf", '"1h"', "true")),
    ],
)
def test_a_bad_container_key_is_refused_whichever_surface_has_it(entry, hint):
    with pytest.raises(SettingsError, match=f"<settings>:2: .*{hint}"):
        Settings.parse(f"[surface.gateway]\n{entry}")


def test_a_container_with_no_image_is_refused_with_the_fix(config, workspace):
    config.write_text('[surface.gateway]\nsandbox = "container"')
    done = execbroker("run", "--surface", "gateway", "-c", ": >marker")
    assert done.returncode == 125 and not (workspace / "marker").exists()
    assert b'image = "' in done.stderr and b"[surface.gateway]" in done.stderr
    assert execbroker("run", "-c", ":").returncode == 0


@pytest.mark.parametrize("surface", ["cli", "gateway", "cron"])
@pytest.mark.parametrize("sandbox", ["auto", "none"])
def test_only_a_gateway_with_no_isolation_is_warned_of_it(surface, sandbox):
    notices = []
    settings = Settings.parse(f'sandbox = "{sandbox}"')
    EscalateServer(settings=settings, surface=surface, on_notice=notices.append)
    warned = (surface, sandbox) == ("gateway", "none")
    assert ["no isolation" in notice for notice in notices] == [True] * warned
