"""Make many calls that change files, in the current folder, and print what each comes to."""

import ctypes
import errno
import fcntl
import os
import resource
import signal
import socket
import stat
import sys
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
W, NEW = os.O_WRONLY, os.O_WRONLY | os.O_CREAT


def show(name, call, *arguments, **options):
    try:
        print(name, arguments, call(*arguments, **options), flush=True)
    except OSError as error:
        print(name, arguments, errno.errorcode[error.errno], flush=True)


def opened(path, flags, mode=0o666, **options):
    fd = os.open(path, flags, mode, **options)
    status = os.fstat(fd)
    kept = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK)
    os.close(fd)
    return fd, oct(status.st_mode), status.st_size * stat.S_ISREG(status.st_mode), kept


def listing(top):
    for folder, folders, files in sorted(os.walk(top)):
        for name in sorted(folders + files):
            status = os.lstat(f"{folder}/{name}")
            yield folder, name, oct(status.st_mode), status.st_size * stat.S_ISREG(status.st_mode)


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def every_call_on_every_kind_of_path():
    paths = ["file", "folder", "empty", "to-file", "to-folder", "to-nothing", "loop", "missing"]
    paths += ["missing/x", "file/x"]
    paths += ["file/", "empty/", "to-file/", "to-folder/", "missing/", "to-folder/../x", ""]
    paths += ["here/x", "/proc/self/cwd/file", "/proc/thread-self/cwd/x", "n" * 300, "x/" * 3000]
    calls = [
        *(
            lambda path, flags=flags: opened(path, flags)
            for flags in (W | os.O_APPEND, NEW | os.O_TRUNC, NEW | os.O_EXCL, NEW | os.O_NOFOLLOW)
        ),
        os.unlink,
        os.rmdir,
        os.mkdir,
        os.mkfifo,
        lambda path: os.chmod(path, 0o751),
        lambda path: os.truncate(path, 2),
        lambda path: os.symlink("file", path),
        lambda path: os.link("file", path),
        lambda path: os.link(path, "new"),
        lambda path: os.rename("file", path),
        lambda path: os.rename(path, "new"),
    ]
    links = {"to-file": "file", "to-folder": "folder", "to-nothing": "nothing", "loop": "loop"}
    before = None
    for number, call in enumerate(calls):
        for at, path in enumerate(paths):
            if before is None or list(listing(".")) != before:
                os.makedirs(f"{TOP}/{number}-{at}/folder/inner")
                os.chdir(f"{TOP}/{number}-{at}")
                os.mkdir("empty")
                with open("file", "w") as file:
                    file.write("text")
                for name, text in (links | {"here": "/proc/self/cwd"}).items():
                    os.symlink(text, name)
                before = list(listing("."))
            show(f"{number} {path[:30]}", lambda call=call, path=path: call(path))
            print([each for each in listing(".") if each not in before])
    os.chdir(TOP)


def descriptors():
    os.umask(0o027)
    show("umask", opened, "masked", NEW)
    setter = threading.Thread(target=os.umask, args=(0o077,))
    setter.start()
    setter.join()
    show("another thread's umask", opened, "masked-more", NEW)
    show("read-only", opened, "fixed", NEW | os.O_EXCL, 0o444)
    show("bad folder", opened, "x", NEW, dir_fd=99)
    show("bad address", lambda: (libc.open(8, NEW, 0), ctypes.get_errno()))
    show("inherited", lambda: os.get_inheritable(libc.open(b"masked", W)))
    show("closed on exec", lambda: os.get_inheritable(libc.open(b"masked", W | os.O_CLOEXEC)))
    show("path only", opened, "masked", os.O_PATH | W)
    unnamed = os.open(".", os.O_TMPFILE | W, 0o666)
    os.write(unnamed, b"unnamed")
    show("link", libc.linkat, -100, b"/proc/self/fd/%d" % unnamed, -100, b"named", 0x400)
    gone = os.open("gone", NEW)
    os.unlink("gone")
    for fd in (
        unnamed,
        gone,
        os.memfd_create("memory"),
        os.pipe()[1],
        socket.socketpair()[0].detach(),
    ):
        show("again", opened, f"/dev/fd/{fd}", NEW | os.O_APPEND)
        show("mode", os.fchmod, fd, 0o604)
    show("device", opened, "/dev/null", NEW | os.O_TRUNC)
    show("own name", opened, "/proc/self/comm", W)
    show("named", opened, "named", W)
    show("parent", os.rmdir, "0-0/folder/..")
    show("no descriptor", libc.fchmod, -100, 0o700)
    show("unknown flag", libc.linkat, -100, b"named", -100, b"flagged", 1)
    show("unknown flag", libc.syscall, 452, -100, b"named", 0o600, 1)  # fchmodat2
    os.truncate("masked", 1)
    show("neither read nor written", opened, "masked", os.O_ACCMODE | os.O_TRUNC)


def locks():
    stale = 0
    for _ in range(50):
        for flags in (NEW, os.O_RDONLY):
            fd = os.open("locked", flags)
            stale += libc.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB) != 0
            os.close(fd)
    print("locks that outlasted their close", stale, flush=True)


def limits():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    show("too large", os.truncate, "named", 200)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    show("no room", opened, "named", W | os.O_TRUNC)
    show("no room", opened, "no-room", NEW)
    print(os.path.getsize("named"), os.path.exists("no-room"), flush=True)


def pipes():
    os.mkfifo("pipe")
    show("no reader", opened, "pipe", W | os.O_NONBLOCK)
    reader = threading.Timer(0.05, lambda: os.close(libc.open(b"pipe", os.O_RDONLY)))
    reader.start()
    show("reader", lambda: opened("pipe", NEW | os.O_TRUNC)[1:])
    reader.join()
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
    show("interrupted", lambda: (libc.open(b"pipe", W), ctypes.get_errno()))


def job_control():
    os.mkfifo("waited")
    if (child := os.fork()) == 0:
        writer = threading.Thread(target=libc.open, args=(b"waited", W))
        writer.start()
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGSTOP)
        writer.join()
        os._exit(0)
    for _ in range(200):
        if stopped := os.waitpid(child, os.WUNTRACED | os.WNOHANG)[0] == child:
            break
        time.sleep(0.05)
    os.kill(child, signal.SIGCONT)
    os.open("waited", os.O_RDONLY)
    print("stopped", stopped, os.waitpid(child, 0)[1], flush=True)


def leases():
    """A holder that gets no turn keeps its lease until the kernel takes it, and then says so."""
    os.close(os.open("leased", NEW))
    held = os.open("leased", os.O_RDONLY)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
    for change in (lambda: os.truncate("leased", 3), lambda: opened("leased", W | os.O_TRUNC)):
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        changer = threading.Thread(target=change)
        changer.start()
        signal.sigtimedwait([signal.SIGIO], 60)
        os.chmod("leased", 0o600)
        show("released", fcntl.fcntl, held, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        changer.join()
        print("leased", os.path.getsize("leased"), flush=True)


def signals():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    failures = 0
    for _ in range(300):
        fd = libc.open(b"brief", NEW | os.O_EXCL, 0o600)
        failures += fd < 0 or libc.close(fd) != 0 or libc.unlink(b"brief") != 0
    print("failures under signals", failures, flush=True)


def terminals():
    master, slave = os.openpty()
    name = os.ttyname(slave)
    os.setsid()
    show("no terminal", opened, "/dev/tty", os.O_RDWR)
    os.open(name, os.O_RDWR | os.O_NOCTTY)
    show("still none", opened, "/dev/tty", os.O_RDWR)
    show("adopted", lambda: os.tcgetpgrp(os.open(name, os.O_RDWR)) == os.getpid())
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    os.write(os.open("/dev/tty", NEW), b"hello")
    show("heard", lambda: os.read(master, 5))


def landlock():
    os.mkdir("allowed")
    owners = {"free": os.getppid(), "confined": os.getpid(), "own": "self"}
    rights = (1 << 1 | 1 << 7 | 1 << 8).to_bytes(8, sys.byteorder)  # write, mkdir and create
    rules = libc.syscall(444, rights, 8, 0)
    folder = os.open("allowed", os.O_PATH).to_bytes(4, sys.byteorder)
    libc.syscall(445, rules, 1, rights + folder, 0)
    libc.prctl(38, 1, 0, 0, 0)
    print("confined", libc.syscall(446, rules, 0), flush=True)

    def attempts():
        for path in ("allowed/x", "allowed/x", "refused", "masked"):
            show("landlock", opened, path, NEW)
            show("landlock", os.mkdir, f"{path}.d")
        for name, owner in owners.items():
            for link in (f"fd/{PIPE}", "cwd/allowed/x"):
                show(f"{name} {link}", lambda path=f"/proc/{owner}/{link}": opened(path, W))

    in_child(attempts)


TOP = os.getcwd()
every_call_on_every_kind_of_path()
descriptors()
PIPE = os.pipe()[1]
for part in (locks, limits, pipes, job_control, leases, signals, terminals, landlock):
    sys.stdout.flush()
    in_child(part)
