# shellcheck shell=bash
# Installs what building and testing need. Sourced by samples/quickstart, tests/run and the like.
# System packages come from apt, or without root from conda-forge; all else stays under build/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=$root/build/deps

say() { printf '== %s\n' "$*" >&2; }
have() { command -v "$1" >/dev/null 2>&1; }

has_headers() {
    printf '#include <%s>\n' "$@" | "${CC:-cc}" -E - >/dev/null 2>&1
}

has_python() {
    python3 -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 10))' 2>/dev/null
}

has_system_packages() {
    have cmake && have make && have "${CXX:-c++}" && has_python &&
        has_headers uv.h jansson.h nettle/hmac.h check.h
}

install_with_apt() {
    say "installing a compiler, CMake and libraries with apt"
    "$@" apt-get update -qq
    "$@" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        build-essential ca-certificates check cmake iproute2 libjansson-dev libuv1-dev \
        nettle-dev python3 python3-venv >/dev/null
}

install_with_conda() {
    say "installing a compiler, CMake and libraries into $deps/conda"
    "$1" create -q -y -p "$deps/conda" --override-channels -c conda-forge \
        c-compiler cxx-compiler cmake make libuv jansson nettle check python=3.12 pip >/dev/null
    touch "$deps/conda/complete"
}

find_conda() {
    command -v micromamba || command -v "${MAMBA_EXE:-mamba}" ||
        command -v "${CONDA_EXE:-conda}" || true
}

need_system_packages() {
    local conda
    conda=$(find_conda)
    if [[ -e $deps/conda/complete ]] || has_system_packages; then
        :
    elif [[ $EUID == 0 ]] && have apt-get; then
        install_with_apt
    elif [[ $conda ]]; then
        install_with_conda "$conda"
    elif have sudo && have apt-get; then
        install_with_apt sudo
    else
        say "a C compiler, CMake, Python 3.10, libuv, Jansson, Nettle or Check is missing."
        say "Install them, or put conda or micromamba on PATH and run this again."
        exit 1
    fi
    if [[ -e $deps/conda/complete ]]; then
        export PATH=$deps/conda/bin:$PATH CMAKE_PREFIX_PATH=$deps/conda
        export CC=$deps/conda/bin/cc CXX=$deps/conda/bin/c++
    fi
    if ! has_python; then
        say "this system's Python is older than 3.10; run this without root, with conda on PATH."
        exit 1
    fi
}

# need_venv NAME REQUIREMENTS: makes build/deps/NAME, again whenever the requirements change.
need_venv() {
    local venv=$deps/$1 wanted=$2
    cmp -s "$wanted" "$venv/installed.txt" && return
    say "installing $(realpath --relative-to="$root" "$wanted") into $venv"
    [[ -x $venv/bin/python ]] || python3 -m venv "$venv"
    # uv installs PyTorch several times faster than pip, but does not read pip's configuration.
    if [[ -z $("$venv/bin/python" -m pip config list | grep index-url || true) ]] &&
        "$venv/bin/python" -m pip install -q uv; then
        "$venv/bin/uv" pip install -q --compile-bytecode --python "$venv/bin/python" -r "$wanted" ||
            return
    else
        "$venv/bin/python" -m pip install -q -r "$wanted" || return
    fi
    cp "$wanted" "$venv/installed.txt"
}

# Makes build/deps/old-torch, with the oldest torch that we support. Fails if it cannot be had.
need_old_torch() {
    local conda
    conda=$(find_conda)
    [[ -e $deps/old-torch/installed.txt ]] && return
    if [[ $conda ]]; then
        say "installing torch 1.13 on Python 3.8 into $deps/old-torch"
        "$conda" create -q -y -p "$deps/old-torch" --override-channels -c conda-forge \
            python=3.8 pytorch-cpu=1.13 numpy >/dev/null && touch "$deps/old-torch/installed.txt"
    else
        python3 -c 'import sys; sys.exit(sys.version_info >= (3, 12))' &&
            need_venv old-torch "$root/tests/requirements-old-torch.txt"
    fi
}

# build NAME CMAKE_OPTIONS...: builds in build/NAME.
build() {
    local folder=$root/build/$1
    shift
    say "building in $folder"
    mkdir -p "$folder"
    if ! { cmake -S "$root" -B "$folder" "$@" &&
        cmake --build "$folder" --parallel "$(nproc)"; } >"$folder/build.log" 2>&1; then
        cat "$folder/build.log" >&2
        exit 1
    fi
}

build_release() { build release -DBUILD_TESTING=OFF -DGPULAUNCH_STATIC=ON; }

build_tests() {
    need_venv tests "$root/tests/requirements.txt"
    need_venv old-nccl "$root/tests/requirements-old-nccl.txt"
    build sanitized -DBUILD_TESTING=ON -DGPULAUNCH_SANITIZE=ON -DGPULAUNCH_WERROR=ON \
        -DCMAKE_BUILD_TYPE=Debug -DNVIDIA_WHEELS="$(echo "$deps"/tests/lib/python3*/site-packages/nvidia)"
}
