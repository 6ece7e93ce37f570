// The rest of the CUDA back end's kernels, compiled for the host.
#include "device/cuda/activation/activation.cu"
#include "device/cuda/attention/self_attention.cu"
#include "device/cuda/loss/cross_entropy.cu"
#include "device/cuda/norm/norm.cu"
#include "device/cuda/optimizer/optimizer.cu"
#include "device/cuda/rope/rope.cu"
#include "device/cuda/rows/rows.cu"
#include "device/cuda/sampling/candidates.cu"
