#!/usr/bin/env bash
# Install the programs that tests and lint call and pip cannot provide, where they are missing.
# Debian's go into the system; actionlint goes into .cache/programs/bin.
set -euo pipefail
programs=$(cd "$(dirname "$0")/.." && pwd)/.cache/programs
actionlint=1.7.12

has() { command -v "$1" >/dev/null; }

missing=()
has g++ || missing+=(g++)
has mpirun || missing+=(openmpi-bin)
has npm || missing+=(npm)
has chromium || has google-chrome || missing+=(chromium)
[ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || missing+=(debian-archive-keyring)
if ((${#missing[@]})); then
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    echo "Installing ${missing[*]}"
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
fi

if ! has actionlint && [ ! -x "$programs/bin/actionlint" ]; then
    echo "Installing actionlint $actionlint"
    if has micromamba; then
        micromamba create --quiet --yes --prefix "$programs" -c conda-forge "actionlint=$actionlint"
    elif has go; then
        GOBIN=$programs/bin go install "github.com/rhysd/actionlint/cmd/actionlint@v$actionlint"
    else
        echo "error: install actionlint, or micromamba or go to fetch it with" >&2
        exit 1
    fi
fi
