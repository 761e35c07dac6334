# Functions that install toolchains under the home folder, as a user would. They run in plain bash.
#
# A manager that `fetch.sh` brought does its own work. Where the comment says "layout", the manager
# cannot be fetched, and a few lines stand in for it. Nothing here links to /usr: the runtimes are
# copies of the system's, or come from the test's mirrors.

managers=$FETCHED/managers

bashrc() { printf '%s\n' "$@" >>~/.bashrc; }

# Usage: copy_program NAME FOLDER
copy_program() { mkdir -p "$2" && cp "$managers/$1" "$2"; }

# Usage: copy_tree SOURCE TARGET [TAR_OPTION...]
copy_tree() {
    mkdir -p "$2"
    tar -ch -C "$1" --hard-dereference --ignore-failed-read --warning=none "${@:3}" . |
        tar -x -C "$2"
}

unpack_node() { mkdir -p "$1" && tar -xzf "$FETCHED/node.tar.gz" --strip-components=1 -C "$1"; }

# Usage: conda_prefix FOLDER PACKAGE...
conda_prefix() {
    "$managers/micromamba" create -qy --no-rc --root-prefix ~/.unused --no-pyc \
        --channel https://conda.example/forge --prefix "$@"
    rm -r ~/.unused
}

# A runtime that does not know that it came from a conda channel. Usage: runtime FOLDER PACKAGE...
runtime() { conda_prefix "$@" && rm -r "$1/conda-meta" ~/.conda; }

install_pyenv() {
    local name version prefix
    name=$(basename "$(realpath /usr/bin/python3)")
    version=$(/usr/bin/python3 -c 'import platform; print(platform.python_version())')
    prefix=~/.pyenv/versions/$version
    copy_tree "/usr/lib/$name" "$prefix/lib/$name" \
        --exclude=./{test,EXTERNALLY-MANAGED,sitecustomize.py,config-*}
    mkdir -p "$prefix"/{bin,lib/python3/dist-packages}
    cp "/usr/bin/$name" "$prefix/bin"
    ln -s "$name" "$prefix/bin/python3"
    ln -s "$name" "$prefix/bin/python"
    "$prefix/bin/python" -m zipfile -e "$FETCHED"/wheels/pip-* "$prefix/lib/python3/dist-packages"
    "$prefix/bin/python" -m compileall -q "$prefix/lib"
    python_script "$prefix" pip
    if [ ! -d "$managers/pyenv" ]; then
        bashrc "export PATH=\"$prefix/bin:\$PATH\""
        return
    fi
    cp -r "$managers"/pyenv/libexec ~/.pyenv
    mkdir ~/.pyenv/bin
    ln -s ../libexec/pyenv ~/.pyenv/bin
    ~/.pyenv/bin/pyenv global "$version"
    bashrc 'export PYENV_ROOT="$HOME/.pyenv"' \
        '[[ -d $PYENV_ROOT/bin ]] && export PATH="$PYENV_ROOT/bin:$PATH"' \
        'eval "$(pyenv init - bash)"'
}

# Usage: python_script PREFIX NAME
python_script() {
    printf '#!%s\nimport runpy\nrunpy.run_module("%s", run_name="__main__", alter_sys=True)\n' \
        "$1/bin/python" "${2/-/_}" >"$1/bin/$2"
    chmod +x "$1/bin/$2"
}

# The layout of pipx, which refuses to install in the test's namespaces.
install_python_app() {
    local venv=~/.local/share/pipx/venvs/$1
    python3 -m venv --without-pip "$venv"
    cp -a "$FETCHED"/apps/* "$venv"/lib/*/site-packages
    python_script "$venv" "$1"
    ln -s "$venv/bin/$1" ~/.local/bin
}

# The layout of nvm.
install_nvm() {
    local prefix=~/.nvm/versions/node/v20.0.0
    unpack_node $prefix
    for name in pnpm yarn; do
        cp -r "$FETCHED/node/node_modules/$name" $prefix/lib/node_modules
        ln -s "../lib/node_modules/$(readlink "$FETCHED/node/node_modules/.bin/$name" | cut -c4-)" \
            $prefix/bin/$name
    done
    mkdir ~/.nvm/alias
    echo v20.0.0 >~/.nvm/alias/default
    cat >~/.nvm/nvm.sh <<'END'
nvm() { export NVM_BIN=$NVM_DIR/versions/node/${2:-$(cat .nvmrc)}/bin; PATH=$NVM_BIN:$PATH; }
nvm use "$(cat "$NVM_DIR/alias/default")"
END
    bashrc 'export NVM_DIR="$HOME/.nvm"' '[ -s "$NVM_DIR/nvm.sh" ] && \. "$NVM_DIR/nvm.sh"'
}

# Usage: rust_toolchain FOLDER
rust_toolchain() {
    local libraries
    libraries=$(ldd /usr/bin/rustc | grep -Eo '/\S*/lib(rustc_driver|std)-\S*')
    copy_tree /usr/lib/rustlib "$1/lib/rustlib" --exclude=gcc-ld
    mkdir "$1/bin"
    cp /usr/bin/{cargo,rustc,rustdoc} "$1/bin"
    cp $libraries "$1/lib"
    patchelf --set-rpath '$ORIGIN/../lib' "$1"/bin/{rustc,rustdoc}
}

install_rustup() {
    local name
    name=stable-$(/usr/bin/rustc -vV | sed -n 's/^host: //p')
    rust_toolchain ~/.rustup/toolchains/"$name"
    mkdir -p ~/.cargo/bin
    if [ -e "$managers/rustup" ]; then
        copy_program rustup ~/.cargo/bin
        for each in cargo rustc rustdoc; do ln -s rustup ~/.cargo/bin/$each; done
        ~/.cargo/bin/rustup -q default "$name" >/dev/null
    else
        ln -s ~/.rustup/toolchains/"$name"/bin/* ~/.cargo/bin
    fi
    echo 'export PATH="$HOME/.cargo/bin:$PATH"' >~/.cargo/env
    bashrc '. "$HOME/.cargo/env"'
}

install_recent_rust() { cp -a "$managers/rust" ~/.rustup/toolchains/recent; }

install_go() {
    copy_tree "$(go env GOROOT)" ~/sdk/go \
        --exclude=./{api,misc,test,src/cmd} --exclude={testdata,'*_test.go','*_race'}
    # Debian's Go has no way to find its own folder.
    bashrc 'export GOROOT="$HOME/sdk/go"'
}

# The layout of SDKMAN.
install_sdkman() {
    local to=~/.sdkman/candidates
    copy_tree "$(dirname "$(dirname "$(realpath /usr/bin/javac)")")" $to/java/1.0 \
        --exclude=./{docs,jmods,legal,man,lib/src.zip}
    copy_tree /usr/share/maven $to/maven/1.0
    copy_tree /usr/share/gradle $to/gradle/1.0
    for name in java maven gradle; do ln -s $to/$name/1.0 $to/$name/current; done
    $to/java/1.0/bin/keytool -importcert -cacerts -storepass changeit -noprompt -alias company \
        -file ~/certs/company.pem
    mkdir ~/.sdkman/{bin,etc,var}
    echo sdkman_auto_env=false >~/.sdkman/etc/config
    echo java maven gradle >~/.sdkman/var/candidates
    cat >~/.sdkman/bin/sdkman-init.sh <<'END'
. "$SDKMAN_DIR/etc/config"
sdk() { export "${2^^}_HOME=$SDKMAN_DIR/candidates/$2/$3" PATH=$SDKMAN_DIR/candidates/$2/$3/bin:$PATH; }
for name in $(cat "$SDKMAN_DIR/var/candidates"); do sdk use "$name" current; done
END
    bashrc 'export SDKMAN_DIR="$HOME/.sdkman"' \
        '[[ -s "$HOME/.sdkman/bin/sdkman-init.sh" ]] && source "$HOME/.sdkman/bin/sdkman-init.sh"'
}

# What the home folder has for every task.
install_the_usual() {
    copy_program uv ~/.local/bin
    copy_program uvx ~/.local/bin
    install_pyenv
    install_nvm
    install_rustup
    install_go
    install_sdkman
    git -C ~/dotfiles init -q
    git -C ~/dotfiles add .
    git -C ~/dotfiles commit -qm start
}
