#!/usr/bin/env bash
# tools/lint.sh [STEP [FILE...]] runs every check, or one, on the whole tree or on some files.
# It expects the tools on PATH and a configured build/release: ./dev lint sees to both.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

steps=(layers format shell ruff mypy page rust tidy)

# sources FIND_TEST... lists the project's own files that pass the test.
sources() {
  find . \( -path ./build -o -path './.*' ! -path './.ci*' -o -name target \) -prune \
    -o -type f \( "$@" \) -printf '%P\n' | sort
}

# The files that a step checks when it is given none.
default_files() {
  case $1 in
    format) sources -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' ;;
    shell) sources -size -64k -exec awk '{ exit !/^#!.*sh$/ }' {} \; ! -empty ;;
    ruff) sources -name '*.py' ;;
    mypy) sources -name '*.py' ! -path './tests/*' ;;
    # The largest first, so that the jobs end together.
    tidy)
      sed -n 's/^ *"file": "\(.*\.cpp\)",\?$/\1/p' build/release/compile_commands.json |
        sort -u | xargs -d '\n' ls -S
      ;;
  esac
}

check_layers() { python tools/check_layers.py; }
check_format() { clang-format --dry-run --Werror "$@"; }
check_shell() { shellcheck "$@"; }
check_ruff() { ruff check --quiet "$@" && ruff format --quiet --diff "$@"; }
check_mypy() { mypy --no-error-summary "$@"; }

# conda-forge's tsc finds its own files through CONDA_PREFIX.
check_page() (
  cd src/serve/page && biome check --error-on-warnings &&
    CONDA_PREFIX=$SHARDLM_WEB_TOOLS tsc --project jsconfig.json
)

check_rust() {
  cargo fmt --manifest-path bridge/Cargo.toml --check &&
    cargo clippy --manifest-path bridge/Cargo.toml --quiet --all-targets -- -D warnings
}

# Clang reads the standard library of the g++ that builds the project, and one SIMD target.
check_tidy() {
  printf '%s\n' "$@" | xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy -p build/release --quiet \
    --extra-arg="--gcc-toolchain=$SHARDLM_TOOLCHAIN" \
    --extra-arg="--sysroot=$("$CXX" -print-sysroot)" \
    --extra-arg=-DHWY_COMPILE_ONLY_STATIC \
    --extra-arg=-Wno-unknown-warning-option
}

run_step() {
  local step=$1 files=("${@:2}")
  ((${#files[@]})) || mapfile -t files < <(default_files "$step")
  echo "lint: $step" >&2
  "check_$step" "${files[@]}"
}

if (($#)); then
  [[ " ${steps[*]} " == *" $1 "* ]] || { echo "lint: the steps are: ${steps[*]}" >&2 && exit 2; }
  run_step "$@"
else
  failed=()
  for step in "${steps[@]}"; do run_step "$step" || failed+=("$step"); done
  ((${#failed[@]} == 0)) || { echo "lint: failed: ${failed[*]}" >&2 && exit 1; }
fi
