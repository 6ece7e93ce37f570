// The CUDA back end's training kernels and their launchers, compiled for the host.
#include "device/cuda/elementwise.cu"
#include "device/cuda/reductions.cu"
#include "device/cuda/self_attention.cu"
