"""Version managers. Each picks the project's version, installs a package and runs a global tool.

Where a manager has two copies of one runtime, the program's path shows which of them it picked.
"""

from .compiled import CRATE, JAVA
from .node import GREET, manifest
from .python import APP, PIPX, UV
from .task import area

CHANNEL = "https://conda.example/forge"
MIRROR = "https://runtimes.example"
WHICH_NODE = "node -p process.execPath"
WHICH_PYTHON = "python -c 'import sys; print(sys.base_prefix)'"
NPM = "npm install; npm test; npm install -g husky; npm ls -g"

PYENV = "runtime ~/.pyenv/versions/3.12.0 python=3.12 pip"
RBENV = """mkdir -p ~/.rbenv/bin; cp -r $managers/rbenv/* ~/.rbenv
ln -s ../libexec/rbenv ~/.rbenv/bin; runtime ~/.rbenv/versions/3.4.0 ruby=3.4
rm ~/.rbenv/versions/*/etc/gemrc # With this, gems go to a folder of their own.
bashrc 'export PATH="$HOME/.rbenv/bin:$PATH"' 'eval "$(rbenv init - bash)"'"""
GEMS = {".ruby-version": "3.4.0\n"} | {
    path: text
    for name in ("greet", "wave")
    for path, text in {
        f"bin/{name}": "#!/usr/bin/env ruby\nputs 'hello'\n",
        f"{name}.gemspec": f"""Gem::Specification.new("{name}", "1.0") do |gem|
            gem.summary, gem.authors, gem.executables = "A test", ["Test"], ["{name}"] end""",
    }.items()
}
UV_PYTHON = """runtime ~/.local/share/uv/python/cpython-3.12.0-linux-$(uname -m)-gnu python=3.12
uv tool install -q --python 3.12 wheel"""
CONDARC = f"echo 'channels: [{CHANNEL}]' >~/.condarc\n"
CONDA = f"""{CONDARC}conda_prefix ~/miniforge3 conda; ~/miniforge3/bin/conda init -q bash
~/miniforge3/bin/conda create -qy -n app greet"""
MICROMAMBA = f"""{CONDARC}copy_program micromamba ~/.local/bin
micromamba shell init -q --shell bash --root-prefix ~/micromamba
micromamba create -qy -r ~/micromamba -n app zstd"""
PIXI = f"""copy_program pixi ~/.pixi/bin; bashrc 'export PATH="$HOME/.pixi/bin:$PATH"'
echo 'default-channels = ["{CHANNEL}"]' >~/.pixi/config.toml
~/.pixi/bin/pixi global install -q greet"""
FNM = f"""copy_program fnm ~/.local/share/fnm
bashrc 'export PATH="$HOME/.local/share/fnm:$PATH"' 'eval "$(fnm env --use-on-cd --shell bash)"'
for each in 20.2.0 20.1.0; do ~/.local/share/fnm/fnm --node-dist-mirror {MIRROR} install $each; done
"""
N = f"""copy_program n ~/n/bin
bashrc 'export N_PREFIX="$HOME/n" N_NODE_MIRROR={MIRROR} N_USE_XZ=0' 'PATH="$N_PREFIX/bin:$PATH"'
. ~/.bashrc; n -q 20.1.0; n -q 20.2.0; npm install -g greet"""
MISE = f"""copy_program mise ~/.local/bin
mise settings node.mirror_url={MIRROR}/; mise settings node.gpg_verify=false
mise settings use_versions_host=false; mise settings disable_hints='*'
mise use -q -g node@20.2.0; mise install -q node@20.1.0; mise exec node@20.1.0 -- npm i -g greet
mise reshim; mise trust -q code/project
"""
MISE_FILES = GREET | {"mise.toml": '[tools]\nnode = "20.1.0"\n[tasks]\nhello = "greet"\n'}
NIX = """export NIX_CONFIG=$'sandbox = false\\nsubstituters ='; mkdir -p /nix/var/nix ~/made/bin
cp /usr/bin/nix ~/made/bin; ln -s nix ~/made/bin/nix-env
printf '#!/bin/sh\\necho hello\\n' >~/made/bin/greet; chmod +x ~/made/bin/greet
nix-env -i "$(nix-store --add ~/made)"; rm -r ~/made
bashrc 'export PATH="$HOME/.nix-profile/bin:$PATH"'"""
BUN = """copy_program bun ~/.bun/bin; ln -s bun ~/.bun/bin/bunx
bashrc 'export BUN_INSTALL="$HOME/.bun"' 'export PATH="$BUN_INSTALL/bin:$PATH"'
~/.bun/bin/bun add -g greet"""

# The rest are layouts. Their shims read the same files as the real ones.
NVM = "cp -a ~/.nvm/versions/node/v20.{0,1}.0; npm i -g --prefix $_ greet"
VOLTA = """unpack_node ~/.volta/tools/image/node/20.1.0; mkdir ~/.volta/{bin,tools/user}
npm install -g --prefix ~/.volta/tools/image/packages/greet greet
echo '{"node": {"runtime": "20.2.0"}}' >~/.volta/tools/user/platform.json
cat >~/.volta/bin/volta-shim <<'END'
#!/bin/bash
version=$(jq -rs '.[0].volta.node // .[1].node.runtime' package.json ~/.volta/tools/user/*.json)
image=$VOLTA_HOME/tools/image
PATH=$image/node/$version/bin:$image/packages/${0##*/}/bin:$PATH exec "${0##*/}" "$@"
END
chmod +x ~/.volta/bin/*; for name in node npm greet; do ln -s volta-shim ~/.volta/bin/$name; done
bashrc 'export VOLTA_HOME="$HOME/.volta"' 'export PATH="$VOLTA_HOME/bin:$PATH"'"""
ASDF = """to=~/.asdf/installs/nodejs/20.1.0; unpack_node $to; npm install -g --prefix $to greet
mkdir -p ~/.asdf/{shims,plugins/nodejs/bin}
echo 'echo bin' >~/.asdf/plugins/nodejs/bin/list-bin-paths
echo nodejs 20.2.0 >~/.tool-versions
cat >~/.local/bin/asdf <<'END'
#!/bin/bash
set -eo pipefail
version=$(cat .tool-versions ~/.tool-versions | sed -n '1s/nodejs //p')
folder=$(sh ~/.asdf/plugins/nodejs/bin/list-bin-paths)
PATH=~/.asdf/installs/nodejs/$version/$folder:$PATH exec "${@:2}"
END
for name in node npm greet; do
    printf '#!/usr/bin/env bash\\nexec asdf exec %s "$@"\\n' $name >~/.asdf/shims/$name
done; chmod +x ~/.asdf/shims/* ~/.local/bin/asdf
bashrc 'export PATH="${ASDF_DATA_DIR:-$HOME/.asdf}/shims:$PATH"'"""
BREW = """to=/home/linuxbrew/.linuxbrew; unpack_node $to/Cellar/node/20.1.0; mkdir $to/{bin,opt}
ln -s ../Cellar/node/20.1.0 $to/opt/node; ln -s ../Cellar/node/20.1.0/bin/{node,npm} $to/bin
echo "prefix=$to" >$to/opt/node/lib/node_modules/npm/npmrc; $to/bin/npm install -g greet
bashrc "export HOMEBREW_PREFIX=$to HOMEBREW_CELLAR=$to/Cellar" 'PATH="$HOMEBREW_PREFIX/bin:$PATH"'
"""


def login(text):
    return f'bash -lec "{text}"'


task = area("Version managers", files=GREET)
layout = area("Layouts", files=GREET)

TASKS = [
    task(
        "pyenv",
        login(f"pyenv version-name; {WHICH_PYTHON}; wheel version"),
        "pip install greet; pyenv rehash",
        "greet; pyenv which greet; python -m venv --without-pip .venv; .venv/bin/python -V",
        files={".python-version": "3.12.0\n"},
        installs=PYENV,
        managers="pyenv micromamba",
        before="pip install wheel; pyenv rehash",
        shows=".pyenv/versions/3.12.0/bin/greet",
    ),
    task(
        "rbenv",
        login("ruby -e 'puts RbConfig.ruby'; wave"),
        "gem install -N --local greet-1.0.gem; rbenv rehash",
        "greet; rbenv which greet",
        files=GEMS,
        installs=RBENV,
        managers="rbenv micromamba",
        before="gem build greet; gem build wave; gem install -N --local wave-*; rbenv rehash",
        shows=".rbenv/versions/3.4.0/bin/greet",
    ),
    task(
        "uv",
        login(f"uv run -q {WHICH_PYTHON}; wheel version"),
        "uv add -q wheel; uv run -q app.py",
        files=APP | {".python-version": "3.12\n"},
        installs=UV_PYTHON,
        managers="micromamba",
        shows="uv/python/cpython-3.12",
        unstable=UV,
    ),
    task(
        "pipx",
        login("wheel version"),
        installs="install_python_app pipx",
        before="pipx install -q wheel",
        env=PIPX,
        offline=True,
        shows="wheel 0.",
    ),
    task(
        "conda",
        login(f"{WHICH_PYTHON}; conda activate app; type greet; greet"),
        "conda create -qy -n new greet >/dev/null",
        "~/miniforge3/envs/new/bin/greet",
        installs=CONDA,
        managers="micromamba",
        shows="miniforge3/envs/app/bin/greet",
        asks=["host conda.example"],
    ),
    task(
        "micromamba",
        login("micromamba activate app; type zstd; zstd -qV"),
        "micromamba install -qy -n app greet",
        "micromamba run -n app greet",
        installs=MICROMAMBA,
        managers="micromamba",
        shows="micromamba/envs/app/bin/zstd",
        asks=["host conda.example"],
    ),
    task(
        "pixi",
        login("type greet; greet"),
        "pixi init -q; pixi add -q greet=1.0",
        "pixi run which greet; pixi run greet",
        files={},
        installs=PIXI,
        managers="pixi",
        shows=".pixi/envs/default/bin/greet\nhello",
        asks=["host conda.example"],
    ),
    task(
        "fnm",
        login(f"fnm use; {WHICH_NODE}; greet"),
        f"{WHICH_NODE}; {NPM}",
        files=GREET | {".node-version": "20.1.0\n"},
        installs=FNM,
        managers="fnm",
        before="fnm exec npm install -g greet",
        shows="node-versions/v20.1.0/installation/bin/node",
    ),
    # This changes the link that the user's own terminal has on its PATH.
    task(
        "fnm-use-without-a-new-shell",
        f"fnm use 20.1.0; {WHICH_NODE}",
        installs=FNM,
        managers="fnm",
        shows="v20.1.0/installation/bin/node",
        needs=("--write={XDG_RUNTIME_DIR}/fnm_multishells",),
        hint="--write {XDG_RUNTIME_DIR}/fnm_multishells,",
        opens=("../run",),
    ),
    task(
        "n",
        login(f"n -q exec auto {WHICH_NODE}; greet"),
        NPM,
        files=GREET | {".node-version": "20.1.0\n"},
        installs=N,
        shows="n/versions/node/20.1.0/bin/node",
    ),
    task(
        "mise-hook",
        login(f"{WHICH_NODE}; greet"),
        f"mise run hello; {NPM}",
        files=MISE_FILES,
        installs=MISE + """bashrc 'eval "$(~/.local/bin/mise activate bash)"'""",
        managers="mise",
        shows="installs/node/20.1.0/bin/node",
    ),
    task(
        "mise-shims",
        f"{WHICH_NODE}; greet; {NPM}",
        files=MISE_FILES,
        installs=MISE + """bashrc 'eval "$(~/.local/bin/mise activate bash --shims)"'""",
        managers="mise",
        shows="installs/node/20.1.0/bin/node",
    ),
    task(
        "rustup",
        login("rustc --print sysroot; rustup show active-toolchain; greet"),
        "cargo run -q",
        files=CRATE | {"rust-toolchain.toml": '[toolchain]\nchannel = "pinned"\n'},
        installs="""rust_toolchain ~/rust/stage2; rustup toolchain link pinned ~/rust/stage2
        cargo install -q greet""",
        managers="rustup",
        shows="rust/stage2",
        skipped=("*/incremental/*",),
        unstable=("*/.rustc_info.json",),
    ),
    task(
        "nix",
        login("greet; realpath ~/.nix-profile/bin/greet"),
        installs=NIX,
        system_folders=("/nix",),
        shows="hello\n/nix/store/",
    ),
    task(
        "bun",
        login("type greet; greet"),
        "bun install --silent; bun run test; bun add --silent husky",
        "bun add -g --silent husky; ls ~/.bun/bin; bunx --silent vite --version",
        installs=BUN,
    ),
    layout(
        "nvm",
        login(f"nvm use; {WHICH_NODE}; greet; {NPM}"),
        files=GREET | {".nvmrc": "v20.1.0\n"},
        installs=NVM,
        shows="v20.1.0/bin/node",
    ),
    layout(
        "volta",
        login(f"{WHICH_NODE}; greet; npm install; npm test"),
        files=manifest(dependencies={"greet": "1"}, volta={"node": "20.1.0"}),
        installs=VOLTA,
        shows="image/node/20.1.0/bin/node",
    ),
    layout(
        "asdf",
        login(f"{WHICH_NODE}; greet; {NPM}"),
        files=GREET | {".tool-versions": "nodejs 20.1.0\n"},
        installs=ASDF,
        shows="nodejs/20.1.0/bin/node",
    ),
    layout(
        "sdkman",
        login("sdk use java 1.0; type java; java src/main/java/App.java; mvn -B -q -v"),
        files=JAVA,
        shows="candidates/java/1.0/bin/java\nhello",
    ),
    layout(
        "homebrew",
        login(f"{WHICH_NODE}; greet; npm install; npm test"),
        installs=BREW,
        system_folders=("/home/linuxbrew",),
        shows="Cellar/node/20.1.0/bin/node",
    ),
]
