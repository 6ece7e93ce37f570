#!/usr/bin/env bash
# check [--device cpu] [STEP...] runs a bundle's checks on a host with a GPU, CUDA 13, PyTorch,
# transformers, PEFT and pytest. It needs no network. With --device cpu it rehearses without a GPU.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

all_steps=(kernels sanitizer reference bench bench_quantized bench_gguf bench_training)
device=cuda
if [[ ${1:-} == --device ]]; then
  device=${2:-}
  shift 2 || true
fi
steps=("${@:-${all_steps[@]}}")
for step in "${steps[@]}"; do
  if [[ " ${all_steps[*]} " != *" $step "* || ! $device =~ ^(cpu|cuda)$ ]]; then
    echo "Usage: check [--device cpu] [STEP...], where the steps are: ${all_steps[*]}" >&2
    exit 2
  fi
done

packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export LD_LIBRARY_PATH=$packages/nvidia/cu13/lib:$packages/nvidia/nccl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PATH=$PWD/bin:$PATH:/usr/local/cuda/bin HF_HUB_OFFLINE=1
export SHARDLM_TEST_BIN=$PWD/bin SHARDLM_TEST_DEVICE=$device
[[ $device == cpu ]] || export SHARDLM_REQUIRE_GPU=1

# On the GPU, and on each instruction set of the host's processor.
check_kernels() { device_tests --gtest_brief=1 && nccl_tests --gtest_brief=1; }

# sanitize TOOL TEST... fails if it runs out of time. Only memcheck also watches cuBLASLt. Under
# racecheck some of its kernels crash even unwatched, so those tests have no GEMM.
sanitize() {
  local tests=("${@:2}") filter watched=(--kernel-name kns=run_kernel)
  [[ $1 != memcheck ]] || watched=()
  filter=$(printf 'Kernels.%s/cuda:' "${tests[@]}")
  timeout 600 compute-sanitizer --tool "$1" "${watched[@]}" --error-exitcode 1 \
    device_tests --gtest_brief=1 --gtest_filter="$filter"
}

check_sanitizer() {
  local shared_memory_users=(LinearIsRightForOneToken LinearIsRightForLongRaggedRows
    'LinearGivesATokenTheSameBits*' 'QuantizedLinearAgrees*' CodedLinearIsRightForLongRows
    AttentionIsRightInLongContexts AttentionIsRightForEachHeadSize 'AttentionIsRightInShortSteps*'
    AttentionIsRightForLongRunsInLongContexts 'SelfAttention*RaggedAlignedHeads'
    'ExpertsGiveATokenItsOwnBits*' 'RouteLists*' 'RouteChoosesMany*' DeltaRuleIsRight
    DeltaScanAndItsGradientAreRight 'TopCandidatesMayAllLie*' 'Normalize*' CrossEntropyIsRight
    'ColumnSums*' 'SumSquares*')
  sanitize memcheck '*' && sanitize synccheck '*' && sanitize racecheck "${shared_memory_users[@]}"
}

check_reference() { python3 -m pytest -q -p no:cacheprovider tests/python/gpus; }
check_bench() { python3 bench/gpu.py --program bin/shardlm --device "$device"; }
check_bench_quantized() { python3 bench/gpu_quantized.py --program bin/shardlm --device "$device"; }
check_bench_gguf() { python3 bench/gpu_gguf.py --program bin/shardlm --device "$device"; }
check_bench_training() { python3 bench/gpu_training.py --program bin/shardlm --device "$device"; }

summary=()
failures=0
for step in "${steps[@]}"; do
  echo "check: $step"
  SECONDS=0
  if [[ $step == sanitizer && $device == cpu ]]; then
    summary+=("$step skipped: it needs a GPU")
  elif "check_$step"; then
    summary+=("$step passed in $SECONDS s")
  else
    summary+=("$step FAILED after $SECONDS s")
    failures=$((failures + 1))
  fi
done
printf 'check: %s\n' "${summary[@]}"
((failures == 0))
