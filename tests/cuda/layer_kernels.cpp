// The CUDA back end's experts and recurrent layers, compiled for the host.
#include "device/cuda/activation/gate.cu"
#include "device/cuda/delta_rule/convolution.cu"
#include "device/cuda/delta_rule/delta_rule.cu"
#include "device/cuda/delta_rule/scan.cu"
#include "device/cuda/experts/experts.cu"
#include "device/cuda/experts/route.cu"
#include "device/cuda/experts/route_gradient.cu"
#include "device/cuda/experts/weigh_rows.cu"
