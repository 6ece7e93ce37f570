// The CUDA back end's products and attention, compiled for the host.
#include "device/cuda/attention/attention.cu"
#include "device/cuda/exchange.cu"
#include "device/cuda/formats/quantized.cu"
#include "device/cuda/matmul/linear.cu"
