#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

/// The sections of a run config, as plain values. An empty optional stands for `auto` or `null`; `resolve` fills those
/// in once it knows the model, the data and the ranks. Keys, limits and help are declared in options.cpp.
namespace trainer {

enum class DeviceKind { cpu, cuda };
enum class Precision { fp32, bf16, fp16, fp8 };
enum class Init { pretrained, random };
enum class Packing { concat, documents, none };
enum class DataFormat { text, jsonl, json, csv, tsv, parquet };
enum class OptimizerKind { adamw, sgd };
enum class Schedule { linear, constant, cosine };
enum class Sharding { none, zero1, zero2, zero3 };
enum class Recompute { none, light, full };
enum class Offload { none, optimizer, all };
enum class StateType { fp32, bf16 };
enum class PipelineSchedule { one_forward_one_backward, zero_bubble };
enum class BaseStorage { native, nf4 };
enum class TextSplit { none, lines, paragraphs };
enum class Clipping { defer, keep };
enum class PreferenceLoss { dpo, orpo };
enum class AttentionKernel { flash, cudnn };

/// A model made from its shape rather than read from a folder.
struct NewModelConfig {
  std::string family;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  std::optional<int64_t> kv_heads;
  std::optional<int64_t> mlp;
  std::optional<int64_t> vocabulary;
  std::optional<int64_t> context;
  std::optional<int64_t> rotary;
  std::optional<bool> tied;
  std::optional<bool> parallel_residual;
  std::optional<int64_t> experts, active_experts;
};

struct ModelConfig {
  std::string path;  ///< empty for a new model
  std::string revision = "main";
  Init init = Init::pretrained;
  std::optional<std::string> tokenizer;
  std::vector<std::string> add_tokens;
  double dropout = 0;
  NewModelConfig shape;                     ///< its context also raises that of a model that is read
  std::optional<std::string> rope_scaling;  ///< a JSON object
  std::optional<double> router_loss;
};

/// How a message of each role is written. Each holds {content} once, and replaces the preset's.
struct RoleTemplates {
  std::optional<std::string> system;
  std::optional<std::string> user;
  std::optional<std::string> assistant;
  std::optional<std::string> tool;
};

/// Neighbouring entries of data.train or data.validation that are read in one way.
struct DataSource {
  int64_t first = 0;
  int64_t count = 0;
  std::string name;
  std::optional<double> weight;
  std::map<std::string, std::string> settings;  ///< its own, such as "text_field", as YAML
};

struct DataConfig {
  std::vector<std::string> train;
  std::vector<std::string> validation;
  std::vector<DataSource> train_sources;  ///< the entries that were written as maps, in order
  std::vector<DataSource> validation_sources;
  double validation_fraction = 0;  ///< when data.validation is a number
  std::optional<int64_t> sequence_length;
  std::optional<DataFormat> format;
  std::string text_field = "text";
  bool is_text_only = false;  ///< of a source that names its text field, whose rows are then never conversations
  bool has_pairs = false;     ///< this and the next follow from the preference section
  bool labels_prompts = false;
  std::optional<std::string> prompt;  ///< templates over a row's fields
  std::optional<std::string> completion;
  std::optional<std::string> chat;            ///< "auto", "chatml", "llama3", or the path of a template
  std::optional<std::string> chat_variables;  ///< a JSON object
  std::optional<int64_t> chat_date;           ///< days since 1970
  RoleTemplates roles;
  std::string messages_field = "messages";
  TextSplit split_text = TextSplit::none;
  bool append_eos = true;
  std::optional<Packing> packing;
  bool shuffle = true;
  std::optional<int64_t> max_sequences;
  std::string cache = "~/.cache/trainer";
  std::optional<int64_t> version;  ///< of the rules by which files become sequences

  /// Raise it whenever data that an earlier release took would give other sequences, so that its runs still resume.
  static constexpr int64_t newest_version = 2;
  bool is_version_1() const { return version == 1; }
};

/// How often something is done. Exactly one of the two is above 0.
struct Interval {
  int64_t steps = 0;
  double epochs = 0;
};

enum class ResultChoice { last, best };

struct TrainConfig {
  std::optional<double> epochs = 1;  ///< exactly one of `epochs` and `steps` is set
  std::optional<int64_t> steps;
  std::optional<int64_t> batch_size;
  std::optional<int64_t> micro_batch_size;
  std::optional<Precision> precision;
  double clip_norm = 1;
  uint64_t seed = 42;
  std::vector<std::string> freeze;
  std::vector<std::string> unfreeze;
  std::optional<double> time_limit;  ///< seconds
  std::optional<Interval> eval_every;
  ResultChoice result = ResultChoice::last;
  std::optional<int64_t> patience;
};

struct OptimizerConfig {
  OptimizerKind name = OptimizerKind::adamw;
  double lr = full_lr;
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  double momentum = 0;
  double weight_decay = 0;
  Schedule schedule = Schedule::linear;
  double min_lr = 0;
  double warmup = 0;  ///< steps, or a fraction below 1
  StateType state = StateType::fp32;

  /// The defaults of `lr`. Release 0.2.0 had the first with LoRA too.
  static constexpr double full_lr = 5e-5, lora_lr = 2e-4;
  /// Preference losses ruin a model at those rates. These are TRL's.
  static constexpr double full_preference_lr = 1e-6, lora_preference_lr = 1e-5;

  static double default_lr(bool lora, bool preference) {
    if (preference) return lora ? lora_preference_lr : full_preference_lr;
    return lora ? lora_lr : full_lr;
  }
};

/// What is gathered and reduced at once.
struct UnitSize {
  enum class Kind { sublayer, block, parameters };
  Kind kind = Kind::block;
  int64_t parameters = 0;
};

struct ParallelConfig {
  std::optional<Sharding> sharding;
  std::optional<int64_t> shard_group;
  UnitSize unit;
  Precision reduce_dtype = Precision::fp32;
  int64_t tensor = 1;
  int64_t context = 1;
  int64_t pipeline = 1;
  int64_t expert = 1;
  std::optional<PipelineSchedule> schedule;
  double timeout = 600;  ///< seconds that a rank may stay silent
};

struct MemoryConfig {
  std::optional<Recompute> recompute;
  std::optional<int64_t> recomputed_blocks;
  std::optional<Offload> offload;
  std::optional<int64_t> offloaded_units;
  std::optional<std::string> offload_path;
  std::optional<int64_t> wave;
  std::optional<int64_t> mlp_chunk;  ///< tokens; 0 for all
  std::optional<int64_t> logits;     ///< bytes of the head's logits that are held at once
  std::optional<int64_t> limit;      ///< bytes per rank
};

struct CheckpointConfig {
  std::optional<Interval> every;  ///< at most one of the two is set; neither for `never`
  std::optional<double> every_seconds = 1800;
  std::optional<int64_t> keep;

  int64_t kept_while_running() const { return keep.value_or(2); }
};

struct LoraConfig {
  int64_t rank = 16;
  double alpha = 32;
  double dropout = 0;
  std::vector<std::string> targets{"all-linear"};
  BaseStorage base = BaseStorage::native;
  std::optional<std::vector<int64_t>> tokens;  ///< whose rows of the embedding and head train too

  struct Shape {
    int64_t rank;
    double alpha;

    float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
  };

  /// These three are no options: they come from the adapter that the run starts from.
  std::map<std::string, Shape> shapes;  ///< of the modules that differ from `rank` and `alpha`
  std::vector<int64_t> embedding_tokens, head_tokens;

  Shape shape_of(const std::string& module) const {
    return shapes.contains(module) ? shapes.at(module) : Shape{rank, alpha};
  }
};

struct PrivacyConfig {
  std::optional<double> epsilon;  ///< at least one of the two is set
  std::optional<double> noise_multiplier;
  double delta = 1e-6;
  double clip_norm = 1;
  std::optional<Clipping> method;
};

struct PreferenceConfig {
  PreferenceLoss loss = PreferenceLoss::dpo;
  double beta = 0.1;
  bool prompt_loss = true;  ///< for ORPO

  bool has_reference() const { return loss == PreferenceLoss::dpo; }
  bool labels_prompt() const { return loss == PreferenceLoss::orpo && prompt_loss; }
};

struct ReportConfig {
  std::vector<std::string> prompts;
  int64_t sample_tokens = 64;
};

struct CudaConfig {
  std::optional<AttentionKernel> attention;
  bool graphs = true;
};

}  // namespace trainer
