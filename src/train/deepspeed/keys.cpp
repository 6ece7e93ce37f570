#include "train/deepspeed/keys.h"

namespace shardlm {

std::vector<std::string> skip_offloads(DeepSpeedSection& zero) {
  std::vector<std::string> offloads;
  for (const std::string_view key : {"offload_optimizer", "offload_param"}) {
    DeepSpeedSection offload = zero.section(key);
    if (offload.has("device") && offload.text("device") != "none") zero.skip({key}, offloads);
  }
  zero.skip(
      {"cpu_offload", "cpu_offload_param", "cpu_offload_params", "cpu_offload_use_pin_memory"},
      offloads);
  return offloads;
}

void finish_zero_section(DeepSpeedSection& zero, std::vector<std::string>& skipped) {
  zero.skip({"allgather_bucket_size",
             "allgather_partitions",
             "allgather_sequential",
             "contiguous_gradients",
             "elastic_checkpoint",
             "enable_sanity_checks",
             "gather_16bit_weights_on_model_save",
             "ignore_unused_parameters",
             "leaf_module",
             "legacy_stage1",
             "load_from_fp32_weights",
             "log_trace_cache_warnings",
             "max_live_parameters",
             "max_reuse_distance",
             "memory_efficient_linear",
             "mics_hierarchical_params_gather",
             "mics_shard_size",
             "model_persistence_threshold",
             "module_granularity_threshold",
             "overlap_comm",
             "override_module_apply",
             "param_persistence_threshold",
             "parameter_alignment",
             "prefetch_bucket_size",
             "reduce_bucket_size",
             "reduce_scatter",
             "retain_gpu_grad_partition_until_step",
             "round_robin_gradients",
             "stage3_allgather_sequential",
             "stage3_gather_16bit_weights_on_model_save",
             "stage3_gather_fp16_weights_on_model_save",
             "stage3_max_live_parameters",
             "stage3_max_reuse_distance",
             "stage3_model_persistence_threshold",
             "stage3_module_granularity_threshold",
             "stage3_param_persistence_threshold",
             "stage3_prefetch_bucket_size",
             "stage3_use_all_reduce_for_fetch_params",
             "sub_group_size",
             "use_all_reduce_for_fetch_params",
             "use_multi_rank_bucket_allreduce",
             "zero_hpz_partition_size"},
            skipped);
  zero.require_off({"zenflow", "zero_quantized_gradients", "zero_quantized_nontrainable_weights",
                    "zero_quantized_weights"});
  zero.finish();
}

void finish_root_section(DeepSpeedSection& root, std::vector<std::string>& skipped) {
  root.skip({"activation_checkpointing",
             "aio",
             "checkpoint",
             "comet",
             "comms_logger",
             "communication_data_type",
             "compile",
             "csv_monitor",
             "disable_allgather",
             "disable_python_gc",
             "dump_state",
             "flops_profiler",
             "gradient_predivide_factor",
             "log_level",
             "memory_breakdown",
             "prescale_gradients",
             "sparse_gradients",
             "steps_per_print",
             "tensorboard",
             "timers",
             "wall_clock_breakdown",
             "wandb",
             "zero_allow_untested_optimizer",
             "zero_force_ds_cpu_optimizer"},
            skipped);
  root.require_off({"amp", "autotuning", "compression_training", "curriculum_learning",
                    "data_efficiency", "dataloader_drop_last", "eigenvalue", "elasticity",
                    "hybrid_engine", "progressive_layer_drop", "quantize_training",
                    "sparse_attention", "torch_autocast", "weight_quantization"});
  root.finish();
}

}  // namespace shardlm
