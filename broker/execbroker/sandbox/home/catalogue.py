"""The records of the tools that have no caches of their own: toolchains, settings and logins.

A folder is shown whole only if it holds nothing but programs and their data. Otherwise its parts
are named. The format `str` copies a file as it is, and is for files with no place for a secret.
"""

from __future__ import annotations

from .formats import bundler, curlrc, json_text, maven, no_keys, nothing, pip_conf, script, uv_toml
from .record import Install, Settings, Tool, inside, installs
from .redaction import docker, gitconfig, lines, shell, toml

CONDA_ROOTS = "$CONDA_ROOT $MAMBA_ROOT_PREFIX $XDG_DATA_HOME/mamba" + inside(
    "~", "anaconda3 miniconda miniconda3 miniforge3 mambaforge micromamba .miniconda3 .miniforge3"
)

# Packages are installed into a version manager's own folder, and it writes shims for them there.
_ITS_FOLDER = (Install(".", opens=False),)

_TOOLCHAINS = (
    Tool(
        "pyenv",
        folder="$PYENV_ROOT ~/.pyenv",
        shown=".",
        versions="versions/*",
        installs=_ITS_FOLDER,
    ),
    Tool("Pipenv", shown="$XDG_DATA_HOME/virtualenvs"),
    Tool("Hatch", shown="$XDG_DATA_HOME/hatch/pythons"),
    Tool(
        "PDM",
        shown="$XDG_DATA_HOME/pdm",
        settings=(Settings("$XDG_CONFIG_HOME/pdm/config.toml", toml),),
    ),
    Tool(
        "Rye",
        "credentials",
        "$RYE_HOME ~/.rye",
        shown="py self shims tools uv",
        settings=(Settings("config.toml", toml), Settings("env", shell)),
    ),
    Tool(
        "nvm",
        folder="$NVM_DIR ~/.nvm $XDG_CONFIG_HOME/nvm",
        shown=".",
        settings=(Settings("versions/node/*/etc/npmrc", lines, takes_logins=True),),
        installs=_ITS_FOLDER,
    ),
    Tool(
        "fnm",
        folder="$FNM_DIR ~/.fnm $XDG_DATA_HOME/fnm",
        shown=".",
        settings=(Settings("node-versions/*/installation/etc/npmrc", lines, takes_logins=True),),
        installs=_ITS_FOLDER,
    ),
    Tool("Volta", folder="$VOLTA_HOME ~/.volta", shown=".", installs=_ITS_FOLDER),
    Tool("n", folder="$N_PREFIX ~/n", shown="n/versions"),
    Tool("nodenv", folder="$NODENV_ROOT ~/.nodenv", shown=".", installs=_ITS_FOLDER),
    Tool(
        "mise",
        "age.txt",
        "$MISE_CONFIG_DIR $XDG_CONFIG_HOME/mise",
        shown="$MISE_DATA_DIR $XDG_DATA_HOME/mise"
        " $MISE_STATE_DIR/trusted-configs $XDG_STATE_HOME/mise/trusted-configs",
        settings=(
            Settings("config.local.toml settings.toml conf.d/*.toml mise.lock", toml),
            Settings("/etc/mise/config.toml", toml),
            Settings("config.toml", toml, "MISE_GLOBAL_CONFIG_FILE"),
        ),
        installs=installs(
            "$MISE_DATA_DIR $XDG_DATA_HOME/mise"
            " $MISE_STATE_DIR/tracked-configs $XDG_STATE_HOME/mise/tracked-configs"
        ),
    ),
    Tool(
        "asdf",
        shown="$ASDF_DIR $ASDF_DATA_DIR ~/.asdf",
        settings=(Settings("~/.asdfrc", lines, "ASDF_CONFIG_FILE"),),
        installs=installs("$ASDF_DATA_DIR ~/.asdf"),
    ),
    Tool("proto", folder="$PROTO_HOME ~/.proto", shown="bin plugins shims tools"),
    Tool("rustup", folder="$RUSTUP_HOME ~/.rustup", shown=".", versions="toolchains/*"),
    Tool(
        "SDKMAN",
        folder="$SDKMAN_DIR ~/.sdkman",
        shown=".",
        settings=(Settings("candidates/maven/*/conf/settings.xml", maven),),
        versions="candidates/*/*",
    ),
    Tool("JDKs", shown="~/.jdks ~/.jenv ~/.jabba/jdk", versions="~/.jenv/versions/*"),
    Tool(
        "rbenv",
        folder="$RBENV_ROOT ~/.rbenv",
        shown=".",
        versions="versions/*",
        installs=_ITS_FOLDER,
    ),
    Tool("RVM", shown="$rvm_path ~/.rvm", settings=(Settings("~/.rvmrc", shell),)),
    Tool("chruby", shown="~/.rubies"),
    Tool(
        "RubyGems",
        "credentials",
        "~/.gem $XDG_DATA_HOME/gem",
        shown="ruby jruby" + inside("$GEM_HOME", "bin extensions gems specifications"),
        settings=(Settings("~/.gemrc $XDG_CONFIG_HOME/gem/gemrc /etc/gemrc", lines),),
    ),
    Tool("Bundler", settings=(Settings("~/.bundle/config", bundler, "BUNDLE_USER_CONFIG"),)),
    Tool("Perl", shown="$PERLBREW_ROOT ~/perl5 ~/.plenv"),
    Tool(
        "Composer",
        "auth.json",
        "$COMPOSER_HOME ~/.composer $XDG_CONFIG_HOME/composer",
        shown="vendor",
        settings=(Settings("auth.json", no_keys), Settings("config.json composer.json", json_text)),
    ),
    Tool("GHCup", shown="$GHCUP_INSTALL_BASE_PREFIX/.ghcup ~/.ghcup $XDG_DATA_HOME/ghcup"),
    Tool(
        "Cabal",
        folder="$CABAL_DIR ~/.cabal",
        shown="bin packages store $XDG_STATE_HOME/cabal/store",
        settings=(Settings("config $XDG_CONFIG_HOME/cabal/config", lines),),
    ),
    Tool(
        "Stack",
        folder="$STACK_ROOT ~/.stack",
        shown="programs snapshots",
        settings=(Settings("config.yaml", lines),),
    ),
    Tool("opam", "log", "$OPAMROOT ~/.opam", shown="."),  # Its logs list all variables.
    Tool("elan", shown="$ELAN_HOME ~/.elan"),
    Tool(
        "Julia",
        "servers",
        "$JULIA_DEPOT_PATH ~/.julia",
        shown="~/.juliaup artifacts compiled environments juliaup packages registries",
    ),
    Tool("R", shown="$R_LIBS_USER ~/R/*-library"),
    Tool("Elixir", "~/.hex/hex.config", shown="~/.mix/archives ~/.mix/elixir ~/.hex/packages"),
    Tool(
        ".NET",
        folder="$DOTNET_ROOT ~/.dotnet",
        shown="dotnet host metadata packs sdk sdk-manifests shared templates tools",
    ),
    Tool("Swift", shown="$SWIFTLY_HOME_DIR $XDG_DATA_HOME/swiftly"),
    Tool("Android", "~/.android/adbkey", shown="$ANDROID_HOME $ANDROID_SDK_ROOT ~/Android/Sdk"),
    Tool(
        "Flutter",
        shown="$FLUTTER_ROOT ~/development/flutter ~/snap/flutter/common/flutter ~/fvm/versions",
    ),
    Tool(
        "Nix",
        "$XDG_CONFIG_HOME/nix/netrc /etc/nix/netrc",
        shown="~/.nix-profile ~/.nix-defexpr $XDG_STATE_HOME/nix/profile",
        settings=(Settings("$XDG_CONFIG_HOME/nix/nix.conf /etc/nix/nix.conf", lines),),
    ),
    Tool("Guix", shown="~/.guix-profile ~/.guix-home/profile $XDG_CONFIG_HOME/guix/current"),
    Tool(
        "Homebrew",
        folder="$HOMEBREW_PREFIX /home/linuxbrew/.linuxbrew ~/.linuxbrew",
        # Its `var` holds the data of databases and other services.
        shown="Caskroom Cellar Homebrew Library bin etc include lib opt sbin share var/homebrew",
        settings=(
            Settings("etc/npmrc", lines),
            Settings("etc/pip.conf", pip_conf),
            Settings("etc/gitconfig", gitconfig),
        ),
    ),
)

# Hermes keeps these in its own folder, and again in each of its profiles.
_HERMES = """
    .env .op.env auth.json auth .anthropic_oauth.json google_token.json google_client_secret.json
    google_oauth_pending.json slack_tokens.json webhook_subscriptions.json mcp-tokens pairing
    credentials cache/bws_cache.json cache/bws_cache.enc.json whatsapp/session"""

_AGENTS = (
    Tool(
        "Claude Code",
        ".credentials.json .claude.json ~/.claude.json ~/.claude.json.backup* ~/.claude/backups",
        "$CLAUDE_CONFIG_DIR ~/.claude",
        shown="local $XDG_DATA_HOME/claude/versions",
        extensions="skills hooks commands plugins/cache plugins/marketplaces ~/.agents/skills",
    ),
    Tool(
        "Codex",
        "auth.json .credentials.json .env",
        "$CODEX_HOME ~/.codex",
        shown="packages",
        extensions="skills",
    ),
    Tool(
        "Gemini CLI",
        "oauth_creds.json mcp-oauth-tokens.json .env",
        "~/.gemini",
        extensions="skills hooks",
    ),
    Tool("Qwen Code", "oauth_creds.json .env", "~/.qwen"),
    Tool(
        "opencode",
        "auth.json mcp-auth.json",
        "$XDG_DATA_HOME/opencode",
        shown="~/.opencode/bin",
        extensions="$XDG_CONFIG_HOME/opencode/skills",
    ),
    Tool("Cursor", shown="$XDG_DATA_HOME/cursor-agent/versions"),
    Tool("OpenClaw", "credentials .env agents/*/agent/auth-profiles.json", "~/.openclaw"),
    Tool(
        "Hermes",
        _HERMES + inside("profiles/*", _HERMES) + " hermes-agent/.env",
        "$HERMES_HOME ~/.hermes",
        shown="hermes-agent node",
    ),
)

GIT_CONFIGS = "$XDG_CONFIG_HOME/git/config ~/.gitconfig"
_START_UP = """~/.bashrc ~/.bash_profile ~/.bash_login ~/.bash_logout ~/.bash_aliases ~/.profile
    ~/.zshenv ~/.zprofile ~/.zshrc ~/.zlogin $ZDOTDIR/.zshenv $ZDOTDIR/.zprofile $ZDOTDIR/.zshrc
    ~/.aliases ~/.exports ~/.functions ~/.path ~/.bashrc.d/*
    $BASH_ENV /etc/environment /etc/profile.d/*.sh"""
_LINTERS = inside(
    "~", ".flake8 .pycodestyle .pylintrc .mypy.ini .isort.cfg .shellcheckrc .yamllint .ripgreprc"
) + inside(
    "$XDG_CONFIG_HOME",
    """black flake8 pycodestyle pylintrc mypy/config ruff/ruff.toml ruff/.ruff.toml shellcheckrc
    ruff/pyproject.toml rustfmt/rustfmt.toml rubocop/config.yml yamllint/config fd/ignore""",
)

_SETTINGS = (
    Tool(
        "git",
        "~/.git-credentials ~/.git-credential-cache $XDG_CONFIG_HOME/git/credentials"
        " $XDG_CACHE_HOME/git/credential",
        settings=(
            Settings("/etc/gitconfig", gitconfig, "GIT_CONFIG_SYSTEM"),
            Settings(GIT_CONFIGS, gitconfig, "GIT_CONFIG_GLOBAL"),
            # A config that lies in the workspace opens nothing, but git needs what it includes.
            Settings("~/.gitconfig* $XDG_CONFIG_HOME/git/config*", gitconfig),
            Settings("~/.gitignore ~/.gitignore_global ~/.gitattributes ~/.gitmessage", str),
            Settings("$XDG_CONFIG_HOME/git/ignore $XDG_CONFIG_HOME/git/attributes", str),
        ),
    ),
    Tool("Mercurial", settings=(Settings("~/.hgrc $XDG_CONFIG_HOME/hg/hgrc", lines),)),
    Tool("Jujutsu", settings=(Settings("~/.jjconfig.toml $XDG_CONFIG_HOME/jj/config.toml", toml),)),
    Tool("shells", settings=(Settings(_START_UP, shell),)),
    Tool(
        "terminals",
        shown="~/.terminfo $TERMINFO",
        settings=(Settings("~/.inputrc ~/.editrc ~/.dircolors ~/.lesskey", str, "INPUTRC"),),
    ),
    Tool(
        "curl", settings=(Settings("~/.curlrc $CURL_HOME/.curlrc $XDG_CONFIG_HOME/curlrc", curlrc),)
    ),
    Tool("Wget", settings=(Settings("~/.wgetrc", lines, "WGETRC"),)),
    Tool(
        "Vim",
        folder="~/.vim",
        shown="autoload bundle colors pack plugged",
        settings=(Settings("~/.vimrc vimrc $XDG_CONFIG_HOME/vim/vimrc", script),),
    ),
    Tool(
        "Neovim",
        folder="$XDG_CONFIG_HOME/nvim",
        shown=inside("$XDG_DATA_HOME/nvim", "lazy plugged site"),
        settings=(Settings("init.vim init.lua lua/*.lua lua/*/*.lua", script),),
    ),
    Tool("nano", settings=(Settings("~/.nanorc $XDG_CONFIG_HOME/nano/nanorc", str),)),
    Tool("linters", settings=(Settings(_LINTERS, str), Settings("", str, "RIPGREP_CONFIG_PATH"))),
    Tool(
        "fonts",
        shown="~/.fonts $XDG_DATA_HOME/fonts $XDG_CONFIG_HOME/fontconfig",
        remade="~/.fontconfig",
    ),
    Tool(
        "Matplotlib",
        folder="$MPLCONFIGDIR $XDG_CONFIG_HOME/matplotlib",
        installs=(Install("."),),  # It ignores its settings unless it can write their folder.
    ),
    Tool(
        "Jupyter",
        folder="$JUPYTER_DATA_DIR $XDG_DATA_HOME/jupyter",
        shown="kernels",
        remade="runtime",
        settings=(Settings("kernels/*/kernel.json", json_text),),
    ),
    Tool(
        "headless browsers",
        remade=inside("$XDG_CONFIG_HOME", "chromium-headless google-chrome-headless")
        + inside(
            "$XDG_CONFIG_HOME", "google-chrome-for-testing google-chrome-for-testing-headless"
        ),
    ),
)

INHERITED = (
    Settings(
        """.editorconfig .gitignore .gitattributes .ignore .rgignore .fdignore .tool-versions .nvmrc
        .node-version .python-version .ruby-version .java-version .go-version .sdkmanrc
        .terraform-version rust-toolchain rust-toolchain.toml rustfmt.toml .rustfmt.toml clippy.toml
        .clippy.toml ruff.toml .ruff.toml .clang-format .clang-tidy .prettierrc .prettierrc.json
        .prettierrc.yaml .eslintrc .eslintrc.json .rubocop.yml .golangci.yml .shellcheckrc
        .browserslistrc global.json go.work pnpm-workspace.yaml pytest.ini""",
        str,
    ),
    Settings(
        """mise.toml .mise.toml mise.local.toml .mise.local.toml .cargo/config.toml .cargo/config
        Cargo.toml pyproject.toml""",
        toml,
    ),
    Settings("uv.toml", uv_toml),
    Settings(".npmrc .yarnrc .yarnrc.yml setup.cfg tox.ini", lines),
    Settings("package.json", json_text),
)
"""What tools look for in each folder above the one that they run in."""

OF_AN_INSTALLATION = (
    Settings("pip.conf", pip_conf),
    Settings(".condarc etc/npmrc", lines),
    Settings("bin/activate bin/postactivate", shell),
    Settings("conda-meta/state", json_text),
    Settings("conf/settings.xml", maven),
)
"""The settings that an installation with no record may hold."""

_BROWSERS = (
    inside("~", ".mozilla .thunderbird .librewolf .waterfox .zen")
    + inside("~/snap", "firefox chromium brave opera vivaldi thunderbird")
    + inside(
        "~/.var/app", "org.mozilla.* org.chromium.Chromium com.google.Chrome com.brave.Browser"
    )
    + inside("~/.var/app", "com.microsoft.Edge com.opera.Opera com.vivaldi.Vivaldi")
    + inside("~/.var/app", "io.gitlab.librewolf-community")
    + inside("$XDG_CONFIG_HOME", "google-chrome google-chrome-beta google-chrome-unstable chromium")
    + inside("$XDG_CONFIG_HOME", "microsoft-edge microsoft-edge-beta microsoft-edge-dev")
    + inside("$XDG_CONFIG_HOME", "BraveSoftware opera vivaldi mozilla")
)
_LOGINS = (
    # What others may not read in /etc is hidden by its mode. These are often left readable.
    Tool("the system", "apt/auth.conf apt/auth.conf.d kubernetes rancher ssl/private", "/etc"),
    Tool("browsers", _BROWSERS),
    Tool("keyrings", "keyrings kwalletd python_keyring ~/.pki", "$XDG_DATA_HOME"),
    Tool("X11", "~/.Xauthority $XAUTHORITY"),
    # Go gives up on one that it cannot read, and Wget complains.
    Tool("netrc", "~/.netrc ~/.authinfo $NETRC", settings=(Settings("~/.netrc $NETRC", nothing),)),
    Tool("SSH", "~/.ssh $SSH_AUTH_SOCK", programs="ssh sftp"),
    Tool("GnuPG", "~/.gnupg $GNUPGHOME", programs="gpg"),
    Tool("pass", "~/.password-store $PASSWORD_STORE_DIR"),
    Tool("1Password", "$XDG_CONFIG_HOME/op"),
    Tool("SOPS", "$XDG_CONFIG_HOME/sops/age"),
    Tool("Vault", "~/.vault-token"),
    Tool("GitHub", "gh hub github-copilot $GH_CONFIG_DIR", "$XDG_CONFIG_HOME", "gh"),
    Tool("GitLab", "$XDG_CONFIG_HOME/glab-cli", programs="glab"),
    Tool(
        "AWS",
        "~/.aws ~/.boto ~/.s3cfg $AWS_SHARED_CREDENTIALS_FILE $AWS_WEB_IDENTITY_TOKEN_FILE",
        programs="aws",
    ),
    Tool("Azure", "~/.azure $AZURE_CONFIG_DIR", programs="az"),
    Tool(
        "Google Cloud",
        "$XDG_CONFIG_HOME/gcloud $CLOUDSDK_CONFIG $GOOGLE_APPLICATION_CREDENTIALS",
        programs="gcloud",
    ),
    Tool("Oracle Cloud", "~/.oci"),
    Tool("DigitalOcean", "$XDG_CONFIG_HOME/doctl"),
    Tool("Fly", "~/.fly/config.yml"),
    Tool("Databricks", "~/.databrickscfg"),
    Tool("rclone", "$XDG_CONFIG_HOME/rclone"),
    Tool("Terraform", "~/.terraformrc ~/.terraform.d/credentials.tfrc.json"),
    Tool("Pulumi", "~/.pulumi/credentials.json"),
    Tool("Kubernetes", "~/.kube $KUBECONFIG", programs="kubectl helm"),
    Tool("Helm", "$XDG_CONFIG_HOME/helm/registry"),
    Tool(
        "Docker",
        "config.json",
        "$DOCKER_CONFIG ~/.docker",
        shown="cli-plugins",
        settings=(Settings("config.json", docker),),
    ),
    Tool("Podman", "$XDG_CONFIG_HOME/containers/auth.json $REGISTRY_AUTH_FILE"),
    Tool("PostgreSQL", "~/.pgpass $PGPASSFILE", programs="psql"),
    Tool("MySQL", "~/.my.cnf ~/.mylogin.cnf", programs="mysql"),
    Tool("twine", "~/.pypirc", programs="twine"),
    Tool("sbt", "~/.sbt/.credentials ~/.sbt/*/credentials.sbt ~/.ivy2/.credentials"),
    Tool("Leiningen", "~/.lein/credentials.clj"),
    Tool("Kaggle", "~/.kaggle"),
)

CATALOGUE = (*_TOOLCHAINS, *_AGENTS, *_SETTINGS, *_LOGINS)
