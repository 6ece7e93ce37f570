#!/usr/bin/env bash
# tools/lint.sh [STEP [FILE...]] runs every check, or one, on the whole tree or on some files.
# It expects the tools on PATH and a configured build/sanitize: ./dev lint sees to both.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

steps=(layers format shell ruff mypy page rust usings tidy)

# sources FIND_TEST... lists the project's own files that pass the test.
sources() {
  find . \( -path ./build -o -path './.*' ! -path './.ci*' -o -name target \) -prune \
    -o -type f \( "$@" \) -printf '%P\n' | sort
}

# The files that a step checks when it is given none.
default_files() {
  case $1 in
    format) sources -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu' ;;
    usings) sources -name '*.cpp' ;;
    shell) sources -size -64k -exec awk '{ exit !/^#!.*sh$/ }' {} \; ! -empty ;;
    ruff) sources -name '*.py' ;;
    mypy) sources -name '*.py' ! -path './tests/*' ;;
    tidy) sed -n 's/^ *"file": "\(.*\.c[px]*\)",\?$/\1/p' build/sanitize/compile_commands.json | sort -u ;;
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
    cargo clippy --manifest-path bridge/Cargo.toml --quiet --release --all-targets -- -D warnings
}

# clang-tidy looks for these in a main file alone, and a unity build's is only a list of the others.
check_usings() {
  local file name status=0
  while IFS=: read -r file name; do
    (($(sed -E 's,(^| )//.*,,' "$file" | grep -cw "$name") > 1)) ||
      { echo "$file: $name is never used" >&2 && status=1; }
  done < <(grep -HoP '^ *(using [\w:]+::\K\w+(?=;)|namespace \K\w+(?= =))' "$@")
  return $status
}

# Prints what the compiler is given for each source: the unity file that lists it, or itself.
translation_units() {
  local file
  for file; do
    grep -rlF --include='unity_*' "\"$file\"" build/sanitize || echo "$file"
  done | sort -u
}

# Clang reads the standard library of the g++ that builds the project, and one SIMD target.
check_tidy() {
  translation_units "$@" | xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy -p build/sanitize --quiet \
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
