#!/usr/bin/env bash
# tools/gpu_bundle.sh [ARCHIVE] builds the cuda preset with its tests, and packs what a GPU host
# needs to check it. Unpack the archive anywhere and run shardlm-gpu/check.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
archive=$(realpath -m "${1:-$root/build/shardlm-gpu.tar.xz}")
most_bytes=60000000
programs=(shardlm device_tests nccl_tests infer_tool)

cd "$root"
./dev build cuda "${programs[@]}"
toolchain=$(realpath "$(./dev exec printenv SHARDLM_TOOLCHAIN)")
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/shardlm-gpu
mkdir -p "$bundle"/{bin,lib}

cp "${programs[@]/#/build/cuda/bin/}" "$toolchain"/bin/{mpiexec,hydra_pmi_proxy} "$bundle/bin"
cp --parents pyproject.toml tests/python/*.py tests/python/*/*.py bench/*.py "$bundle"
cp tools/gpu_bundle_check.sh "$bundle/check"

# The toolchain's libraries, but for the two large ones that come with PyTorch.
ldd "${programs[@]/#/build/cuda/bin/}" "$toolchain"/bin/{mpiexec,hydra_pmi_proxy} |
  awk '$2 == "=>" && $1 !~ /^lib(cublasLt|nccl)\./ { print $1, $3 }' | sort -u |
  while read -r name path; do
    [[ $(realpath "$path") != "$toolchain"/* ]] || cp "$path" "$bundle/lib/$name"
  done
"$toolchain/bin/$(uname -m)-conda-linux-gnu-strip" --strip-unneeded "$bundle"/{bin,lib}/*

XZ_OPT=-T0 tar -C "$staging" -cJf "$archive" shardlm-gpu
bytes=$(stat -c %s "$archive")
echo "$archive: $((bytes / 1000000)) MB"
((bytes < most_bytes)) || { echo "gpu_bundle: that is over $((most_bytes / 1000000)) MB" >&2 && exit 1; }
