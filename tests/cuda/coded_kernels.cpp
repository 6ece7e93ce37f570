// The CUDA back end's kernels for GGUF's quantized types, compiled for the host.
#include "device/cuda/formats/coded.cu"
#include "device/cuda/formats/coded_linear.cu"
