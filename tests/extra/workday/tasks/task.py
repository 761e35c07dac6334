"""What a task is made of."""

from dataclasses import dataclass, field


@dataclass
class Task:
    area: str
    name: str
    steps: tuple
    """Scripts, run with `set -e` in a git repository. Each gets a session of its own."""
    shows: str
    """Text in the output that proves that the work was done."""
    files: dict = field(default_factory=dict)
    """The project's first commit."""
    installs: str = ""
    """What the user ran at home, with the functions of `installers.sh`, before a new terminal."""
    managers: str = ""
    """Those that it needs and that `fetch.sh` may have had to leave out."""
    system_folders: tuple = ()
    """Folders that root made for the user, such as /nix."""
    before: str = ""
    after: str = ""
    """These two run in plain bash. The output of `after` is compared too."""
    env: dict = field(default_factory=dict)
    status: int = 0
    caches: bool = True
    """Whether the user has cache folders already."""
    company_trusted: bool = True
    """Whether the system and the user's variables trust the company's authority."""
    rules: str = ""
    """The user's own, beside the starter's."""
    offline: bool = False
    """Whether it uses no server, and runs outside the test's namespaces."""
    asks: list = field(default_factory=list)
    """Its questions in order, as `compare.topic` words them."""
    needs: tuple = ()
    """The flags without which it must fail. Such a task counts as one that needs a rule."""
    hint: str = ""
    """What it must be told without them."""
    opens: tuple = ()
    """What a grant or those flags let it change in the home folder."""
    makes: tuple = ()
    """Folders of its own at home, of which the user must be told."""
    noise: str = ""
    """A pattern for output that differs between two runs in plain bash."""
    unstable: tuple = ()
    """Globs for files whose content differs between such runs."""
    skipped: tuple = ()
    """Globs for files whose names differ too."""


def area(title, **usual):
    """A function that makes the tasks of one area."""
    return lambda name, *steps, shows="hello", **more: Task(
        title, name, steps, shows, **usual | more
    )
