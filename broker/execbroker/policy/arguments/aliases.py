"""The other names that common tools accept for their own subcommands. No I/O.

Aliases that a settings file defines, as git's, cargo's and gh's can, are not known here.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import product

Phrase = tuple[str, ...]


class Aliases:
    """`groups` has the subcommands that mean the same. A semicolon or a newline parts the groups, a
    comma the subcommands of one, and a bar the choices for one word.

    A tool that takes the start of a name for the whole lists all its other names in `abbreviates`.
    Each of `skips` may stand before any subcommand.
    """

    def __init__(self, groups: str, abbreviates: str = "", skips: str = "") -> None:
        self._groups, self._abbreviates = groups, abbreviates
        self.skips = frozenset(skips.split())

    @cached_property
    def same(self) -> dict[Phrase, frozenset[Phrase]]:
        """For each subcommand that has another name, all of its names."""
        table: dict[Phrase, frozenset[Phrase]] = {}
        for group in re.split(r"[;\n]", self._groups):
            spelled = ([word.split("|") for word in each.split()] for each in group.split(","))
            phrases = frozenset(phrase for words in spelled if words for phrase in product(*words))
            table |= dict.fromkeys(phrases, phrases)
        return table

    @cached_property
    def starts(self) -> frozenset[Phrase]:
        """What a subcommand of several words can begin with."""
        return frozenset(each[:end] for each in self.same for end in range(1, len(each)))

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset((*self._abbreviates.split(), *(each[0] for each in self.same)))

    def first_words(self, word: str) -> Iterator[str]:
        """The names for which `word` could stand. A tool refuses one that has several, and which
        those are depends on its version, so all of them count."""
        if not self._abbreviates or word in self._names:
            yield word
        elif word:  # npm takes `installTest` for `install-test`.
            start = re.sub(r"[A-Z]", lambda letter: f"-{letter[0].lower()}", word)
            names = (name for name in self._names if name.startswith(start))
            yield from [start] if start in self._names else names


NPM = Aliases(
    """owner|author; docs|home; bugs|issues; view|info|show|v; search|find|s|se; rebuild|rb
    install|add|i|in|ins|inst|insta|instal|isnt|isnta|isntal|isntall; ls|list; ll|la; link|ln
    uninstall|unlink|remove|rm|r|un; init|create|innit; install-test|it; config|c; test|tst|t
    install-ci-test|cit|sit|clean-install-test; update|u|up|upgrade|udpate; dedupe|ddp; exec|x
    run|run-script|rum|urn; ci|clean-install|ic|install-clean|isntall-clean; explain|why
    version|verison; help|hlep; dist-tag|dist-tags; org|ogr; adduser|add-user
    owner rm|remove; owner ls|list; token revoke|rm|delete|remove; token list|ls; access list|ls
    dist-tag add|a|set|s; dist-tag rm|r|del|d|remove; dist-tag ls|l|sl|list; org set|add
    cache clean|clear|rm; cache verify|check; config delete|rm|del; config list|ls
    config set, set; config get, get; profile enable-2fa|enable-tfa|enable2fa|enabletfa
    profile disable-2fa|disable-tfa|disable2fa|disabletfa""",
    abbreviates="""approve-scripts audit bin completion deny-scripts deprecate diff doctor edit
    explore find-dupes fund help-search hook install-scripts login logout outdated pack ping pkg
    prefix prune publish query repo restart root sbom set-script shrinkwrap stage star stars start
    stop team trust undeprecate unpublish unstar whoami""",
)
PNPM = Aliases(
    """ci|clean-install|ic|install-clean; config|c; install|i; install-test|it; link|ln; list|ls
    ll|la; rebuild|rb; remove|uninstall|rm|un|uni; run|run-script; unlink|dislink
    update|up|upgrade; view|info|show|v; search|find|s|se; docs|home; bugs|issues
    config set, set; config get, get""",
    skips="recursive multi m",
)
YARN = Aliases(
    "upgrade-interactive|upgradeInteractive; generate-lock-entry|generateLockEntry",
)
GEM = Aliases(
    "install|i; signin|login; signout|logout",
    abbreviates="""build cert check cleanup contents dependency environment exec fetch
    generate_index help info list lock mirror open outdated owner pristine push query rdoc rebuild
    search server sources specification stale uninstall unpack update which yank""",
)
CARGO = Aliases("build|b; check|c; doc|d; run|r; test|t; remove|rm")
GIT = Aliases("add|stage; init|init-db; fsck|fsck-objects; blame|pickaxe")
UV = Aliases(
    """venv|virtualenv|v; cache clean|clear, clean; pip list|ls; python list|ls; tool list|ls
    tool upgrade|update; tool update-shell|ensurepath"""
)
GH = Aliases(
    """agent-task|agent-tasks|agent|agents; attestation|at; codespace|cs; ruleset|rs; skill|skills
    extension|extensions|ext; extension remove|uninstall; pr checkout|co, co
    secret delete|remove; variable delete|remove; skill install|add; skill preview|show
    gist create|new; issue create|new; pr create|new; release create|new; repo create|new
    repo autolink create|new; repo autolink list|ls; repo deploy-key list|ls; alias list|ls
    repo gitignore list|ls; repo license list|ls; cache list|ls; codespace list|ls; config list|ls
    discussion list|ls; extension list|ls; gist list|ls; gpg-key list|ls; issue list|ls
    label list|ls; org list|ls; pr list|ls; project list|ls; release list|ls; repo list|ls
    ruleset list|ls; run list|ls; secret list|ls; skill list|ls; ssh-key list|ls; variable list|ls
    workflow list|ls"""
)
DOCKER = Aliases(
    """attach, container attach; commit, container commit; cp, container cp; top, container top
    create, container create; diff, container diff; exec, container exec; run, container run
    export, container export; kill, container kill; logs, container logs; port, container port
    ps, container ls|list|ps; pause, container pause; rename, container rename
    restart, container restart; rm, container rm|remove; start, container start
    stats, container stats; stop, container stop; unpause, container unpause
    update, container update; wait, container wait; history, image history; import, image import
    build, image|builder build, buildx build|b; load, image load; images, image ls|list
    pull, image pull; push, image push; rmi, image rm|remove; save, image save; tag, image tag
    events, system events; info, system info; context ls|list; context rm|remove; network ls|list
    network rm|remove; plugin ls|list; plugin rm|remove; volume ls|list; volume rm|remove"""
)
