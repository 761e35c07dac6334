"""Nothing here starts a real rm, dd, mkfs or shutdown: requests are values, and programs stubs."""

import os
import shlex

import pytest

from execbroker import ExecRequest, Verdict
from execbroker.policy import floor
from support import records, script


def judge(command, cwd="/srv/app", **fields):
    argv = tuple(shlex.split(command))
    return floor(ExecRequest(**{"program": f"/stub/{argv[0]}", **fields}, argv=argv, cwd=str(cwd)))


BELOW = """
execbroker allow --host a; execbroker stop a; execbroker status; execbroker approvals answer a once
python3 -m execbroker allow; python3.12 -I -X dev -Bmexecbroker stop; sudo -u me execbroker allow
python -m execbroker.__main__ status; python3 /opt/bin/execbroker allow
rm -rf /; rm -fr /; rm -R /; rm -f -r //; rm -vRf /.; rm --recursive /; rm --rec /; rm --r /
rm / -rf; rm -rf -- /; rm -rf --no-preserve-root /; rm -rf build /etc; rm -rf /usr/; rm -rf /bin
rm -rf /bin/; rm -rf //usr//lib/; rm -rf /etc/../var; rm -rf ../..; rm -rf ../../etc; rm -rf /tmp
rm -rf /proc/self/cwd/../../usr; busybox rm -rf /; toybox rm -r /etc; sudo rm -rf /
sudo -u root A=b /bin/rm -rf /usr; doas reboot
mkfs /dev/sda; mkfs.ext4 disk.img; mkfs -V /dev/sda; mke2fs /dev/sda; mkswap /dev/sda2
busybox mkfs.vfat /dev/sda; wipefs -a /dev/sda; wipefs --all /dev/sda; blkdiscard /dev/sda
dd if=x of=/dev/sda; dd of=/dev/nvme0n1p2; dd of=../../dev/vda1; dd of=/dev/mapper/root
dd of=/dev//mmcblk0; dd of=/dev/disk/by-id/x; busybox dd of=/dev/xvda
shutdown; shutdown -h now; shutdown -h; reboot; halt -p; poweroff; busybox poweroff; init 0
telinit -t 5 6; systemctl poweroff; systemctl --force reboot; systemctl --message bye halt
systemctl start reboot.target; systemctl isolate poweroff; loginctl poweroff
"""
ORDINARY = """
git status; execbroker check git status; python3 -m other allow; echo execbroker allow
python3 -c pass execbroker allow; python3 tool.py -m execbroker allow; sudo ufw allow 22
rm -rf build; rm -rf /tmp/x; rm -rf /tmp/a /tmp/b; rm -rf /var/lib/apt/lists; rm -rf ../other
rm -rf etc usr; rm -f /etc; rm --force /; rm -- -r /; rm -rf ''; rm -rf; rm; rm -rf /usr/src/app
dd of=/dev/null; dd if=/dev/sda of=disk.img; dd of=/dev/stdout; dd of=/dev/shm/sda; dd of=sda; dd
mkfs --help; mkfs.ext4 -V; mkfs.sh x; mkfifo x; wipefs /dev/sda; shutdown --help; shutdown -c
shutdown.sh; init; init project 0; systemctl; systemctl status reboot.target; systemctl restart app
systemctl -p reboot show; busybox; busybox ls -r /; echo rm -rf /; sudo; sudo ls -R /; git rm -r /
"""


def commands(text):
    return [each for line in text.strip().splitlines() for each in line.split("; ")]


@pytest.mark.promise(
    "The commands of the floor are denied, through a link or under another `argv[0]` too.",
    page="reference/rules.md",
)
@pytest.mark.parametrize("command", commands(BELOW))
def test_the_floor_denies(command):
    verdict = judge(command)
    assert (verdict.action, verdict.decided_by) == ("deny", "floor")


@pytest.mark.parametrize("command", commands(ORDINARY))
def test_ordinary_work_is_untouched(command):
    assert judge(command) is None


def test_home_and_its_ancestors_are_kept_and_what_is_in_it_is_not(home):
    for target in (home, f"{home}/", home.parent, ".", "../home"):
        assert "home folder" in judge(f"rm -r {target}", home).reason
    for target in (home / ".cache", f"{home}2", str(home)[:-1]):
        assert judge(f"rm -r {target}", home) is None


def test_a_home_that_is_a_link_is_kept_under_both_names(home, scratch, monkeypatch):
    (scratch / "link").symlink_to(home)
    monkeypatch.setenv("HOME", f"{scratch}/link/")
    assert judge("rm -r link", scratch)
    assert judge("rm -r home", scratch)


@pytest.mark.parametrize("folder", ["/", "/etc", "~"])
def test_an_expanded_star_counts_as_the_folder(folder, home):
    for name in ("a", "b", "c", ".hidden"):
        (home / name).mkdir()
    folder = os.path.expanduser(folder)
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    assert judge(shlex.join(["rm", "-rf", *names]), folder)
    assert judge("rm -rf a b", home) is None


def test_a_link_is_followed_only_where_rm_would_follow_it(workspace):
    (workspace / "link").symlink_to("/usr")
    assert judge("rm -rf link", workspace) is None
    for target in ("link/", "link/.", "link/share", "link/../etc"):
        assert judge(f"rm -rf {target}", workspace)


def test_dd_follows_a_link_to_a_disk(workspace):
    (workspace / "out").symlink_to("/dev/sdz")
    assert "/dev/sdz" in judge("dd of=out", workspace).reason


@pytest.mark.promise(
    "The commands of the floor are denied, through a link or under another `argv[0]` too.",
    page="reference/rules.md",
)
def test_another_name_does_not_hide_the_program():
    assert judge("tidy -rf /", program="/usr/bin/rm", path="/srv/app/tidy")
    assert judge("rm -rf /", program="/bin/busybox", path="/srv/app/tidy")
    assert judge("reboot", program="/usr/bin/systemctl", path="/sbin/reboot")
    assert judge("tidy /", interpreter="/usr/bin/rm", shebang=("/bin/rm", "-rf"))
    assert judge("ls -r /", program="/bin/busybox", path="/bin/ls") is None


def test_odd_requests_do_not_raise():
    assert floor(ExecRequest(program="/bin/rm", argv=(), cwd="/")) is None
    for argv in (("rm", "-r", "a\0/\udcff/"), ("dd", "of=\0"), ("sudo",) * 5000):
        assert floor(ExecRequest(program=f"/bin/{argv[0]}", argv=argv, cwd="/srv")) is None


@pytest.mark.anyio
@pytest.mark.parametrize(
    "policy", ["", 'rule("reboot", action="escalate")', lambda _request: Verdict.escalate()]
)
async def test_no_policy_lifts_the_floor(policy, make_server, outside, workspace, logs):
    stub = script(outside / "reboot", f": > {workspace}/marker")
    result = await make_server(policy).exec(str(stub), cwd=workspace)
    assert result.exit_code == 1
    assert b"stopping the machine is never allowed" in result.stderr
    assert not (workspace / "marker").exists()
    assert records(logs, "exec")[-1]["decided_by"] == "floor"
