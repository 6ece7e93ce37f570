// The CUDA back end's inference kernels and their launchers, compiled for the host.
#include "device/cuda/attention.cu"
#include "device/cuda/exchange.cu"
#include "device/cuda/linear.cu"
#include "device/cuda/quantized.cu"
#include "device/cuda/rows.cu"
