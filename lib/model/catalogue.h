#pragma once

#include "model/decoder.h"
#include "model/linear.h"
#include "model/normalizer.h"
#include "model/token_rows.h"

namespace trainer {

class MixtureLayer;
struct StackedLinear;

/// A Hugging Face linear module, or the part of a fused one that is Q, K, V, the gate or its factor.
struct Projection {
  std::string module;
  std::string part;
  int64_t width = 0;         ///< on the side that is not the hidden one
  int64_t stored_width = 0;  ///< of the whole module
  RowMap source;
  bool has_bias = false;
  int shared_weight = -1;  ///< the parameter of a tied head
  bool is_head = false;
  bool is_whole = false;  ///< on every tensor rank
};

/// Declares a model's parameters as its layers are put together, and applies freezing and LoRA to them. Each function
/// returns parameters' numbers, and notes them for the layer being built.
class Catalogue {
 public:
  Catalogue(const Architecture& architecture, const Tuning& tuning, const Cut& cut)
      : architecture_(architecture), tuning_(tuning), cut_(cut) {}

  int table(const std::string& module, int64_t rows, bool per_token);
  /// `whole` splits it over the tensor ranks, and `own_weights` leaves out the bias.
  Normalizer norm(const std::string& module, int64_t width, QkNorm kind = QkNorm::none);
  /// Appends a segment, with its adapter if it has one, and returns its bias or -1.
  int attach(Linear& linear, const Projection& projection);
  /// All of the layer but its norm. `block` begins the names.
  void declare_experts(MixtureLayer& layer, const std::string& block, op::Curve curve);

  /// The rows of `table` that LoRA trains, unless all of it is trained.
  TokenRows token_rows(int table, bool is_head);

  const ParamSpec& operator[](int param) const { return decoder_.parameters[param]; }

  /// Notes a parameter of an earlier layer for this one too.
  void share(int param);
  void finish_layer(std::unique_ptr<Layer> layer);
  Decoder finish();

 private:
  /// One projection of all of a block's experts.
  struct Stack {
    std::string name;
    std::vector<std::string> parts, stored_parts;  ///< its modules in a dense MLP, and in the family's files
    int64_t outputs, inputs;
  };

  int add(ParamSpec spec);
  ParamSpec split_rows(const Projection& projection, const std::string& tensor, int64_t cols) const;
  bool is_target(const Projection& projection);
  void adapt(Linear& linear, const Projection& projection);
  ParamSpec stacked(const std::string& tensor, int64_t rows_each, int64_t cols) const;
  bool is_stack_target(const std::string& experts, const Stack& stack);
  StackedLinear stack(const std::string& block, const Stack& of);
  int gate(const std::string& block, const std::string& name, int64_t logits);
  void check_expert_adapters() const;
  void pad_frozen_weights();
  void apply_globs(const char* key, const std::vector<std::string>& globs, bool trained);

  const Architecture& architecture_;
  const Tuning& tuning_;
  Cut cut_;
  Decoder decoder_;
  std::vector<int> of_layer_;
  std::vector<std::string> linear_modules_;
};

}  // namespace trainer
