#pragma once

#include <set>

#include "config/sections.h"

namespace trainer {

/// One experiment. Only the commands and the folders that run them see all of it; everything else takes its section.
struct RunConfig {
  std::string output;
  std::optional<DeviceKind> device;
  ModelConfig model;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  ParallelConfig parallel;
  MemoryConfig memory;
  CheckpointConfig checkpoint;
  ReportConfig report;
  CudaConfig cuda;
  std::optional<LoraConfig> lora;
  std::optional<PrivacyConfig> privacy;
  std::optional<PreferenceConfig> preference;
  std::set<std::string> given;  ///< the keys and sections that a file or --set gave a value
};

}  // namespace trainer
