#include "model/catalogue.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"

namespace trainer {
namespace {

constexpr std::string_view all_linear = "all-linear";

/// As in PEFT: the module's whole name, or its last parts.
bool names_module(const std::string& target, const std::string& module) {
  return module == target || module.ends_with("." + target);
}

ParamSpec replicated(std::string tensor, std::vector<int64_t> shape) {
  const int64_t rows = shape[0];
  const int64_t cols = shape.size() > 1 ? shape[1] : 1;
  return {
      .tensor = std::move(tensor), .stored_shape = std::move(shape), .rows = rows, .cols = cols, .local = {0, rows}};
}

void transpose_source(ParamSpec& spec) {
  spec.source.transposed = true;
  std::ranges::reverse(spec.stored_shape);
}

}  // namespace

int Catalogue::add(ParamSpec spec) {
  spec.decays = !spec.is_vector();
  spec.trained = spec.adapter || !tuning_.lora;
  decoder_.parameters.push_back(std::move(spec));
  share(static_cast<int>(decoder_.parameters.size()) - 1);
  return of_layer_.back();
}

void Catalogue::share(int param) {
  if (param >= 0) of_layer_.push_back(param);
}

/// With no `cols`, a vector.
ParamSpec Catalogue::split_rows(const Projection& projection, const std::string& tensor, int64_t cols) const {
  ParamSpec spec{.tensor = projection.module + tensor,
                 .part = projection.part,
                 .stored_shape = {projection.stored_width},
                 .source = projection.source,
                 .rows = projection.width,
                 .cols = std::max<int64_t>(cols, 1),
                 .local = projection.is_whole ? Range{0, projection.width}
                                              : even_part(projection.width, cut_.tensor_degree, cut_.tensor_rank),
                 .spread = projection.is_whole ? Spread::replicated : Spread::split,
                 .per_token = projection.is_head};
  if (cols > 0) spec.stored_shape.push_back(cols);
  return spec;
}

int Catalogue::table(const std::string& module, int64_t rows, bool per_token) {
  ParamSpec spec = split_rows({.module = module, .width = rows, .stored_width = rows}, ".weight", architecture_.hidden);
  spec.per_token = per_token;
  spec.fill = Fill::normal;
  spec.fill_scale = static_cast<float>(architecture_.init_std);
  return add(spec);
}

Normalizer Catalogue::norm(const std::string& module, int64_t width, QkNorm kind) {
  ParamSpec weight = kind == QkNorm::whole
                         ? split_rows({.module = module, .width = width, .stored_width = width}, ".weight", 0)
                         : replicated(module + ".weight", {width});
  const bool adds_one = architecture_.norm == Norm::rms_plus_one;
  const bool centred = architecture_.norm == Norm::layer;
  weight.fill = adds_one ? Fill::zeros : Fill::ones;
  return {.weight = add(weight),
          .bias = centred && kind != QkNorm::own_weights ? add(replicated(module + ".bias", {width})) : -1,
          .width = weight.local.size(),
          .eps = static_cast<float>(architecture_.norm_eps),
          .centred = centred,
          .weight_offset = adds_one ? 1.0F : 0.0F};
}

int Catalogue::attach(Linear& linear, const Projection& projection) {
  const bool narrows = linear.way == Linear::Way::narrows;
  const int64_t hidden = architecture_.hidden;
  ParamSpec weight = split_rows(projection, ".weight", hidden);
  if (narrows != (architecture_.stores_input_major && !projection.is_head)) transpose_source(weight);
  weight.input_down_rows = narrows;
  weight.fill = Fill::normal;
  // What is added to the residual stream starts smaller, so that its variance does not grow with the depth.
  const double depth = narrows ? 2 * static_cast<double>(architecture_.layers) : 1;
  weight.fill_scale = static_cast<float>(architecture_.init_std / std::sqrt(depth));
  // Blocks of 64 inputs must not straddle tensor ranks.
  const bool whole_blocks = hidden % op::nf4_block == 0 && (!narrows || projection.width % op::nf4_block == 0);
  weight.quantised = tuning_.lora && tuning_.lora->base == BaseStorage::nf4 && !projection.is_head && whole_blocks;
  if (weight.quantised && narrows && !projection.is_whole &&
      projection.width % (op::nf4_block * cut_.tensor_degree) != 0) {
    throw SettingError("parallel.tensor", "is {}, which cuts the NF4 blocks of {}; use a degree that divides {}",
                       cut_.tensor_degree, projection.module, projection.width / op::nf4_block);
  }

  share(projection.shared_weight);
  const int param = projection.shared_weight >= 0 ? projection.shared_weight : add(weight);
  linear.segments.push_back({param, Range{0, weight.local.size()}.shifted(linear.width())});
  if (is_target(projection)) adapt(linear, projection);
  if (!projection.has_bias) return -1;
  return add(narrows ? replicated(projection.module + ".bias", {hidden}) : split_rows(projection, ".bias", 0));
}

TokenRows Catalogue::token_rows(int table, bool is_head) {
  if (!tuning_.lora) return {};
  const ParamSpec whole = (*this)[table];
  std::vector<int64_t> tokens = is_head ? tuning_.lora->head_tokens : tuning_.lora->embedding_tokens;
  std::set<int64_t> sorted(tokens.begin(), tokens.end());
  for (const int64_t token : tuning_.lora->tokens.value_or(std::vector<int64_t>{})) {
    if (sorted.insert(token).second) tokens.push_back(token);
  }
  const auto thaws = [&](const std::string& glob) { return fnmatch(glob.c_str(), whole.tensor.c_str(), 0) == 0; };
  if (tokens.empty() || std::ranges::any_of(tuning_.unfreeze, thaws)) return {};
  if (*sorted.rbegin() >= whole.rows) {
    throw SettingError("lora.tokens", "has {}, but the model's ids end at {}", *sorted.rbegin(), whole.rows - 1);
  }
  ParamSpec spec =
      replicated(whole.tensor.substr(0, whole.tensor.rfind('.')) + TokenRows::suffix, {std::ssize(tokens), whole.cols});
  spec.adapter = true;
  spec.fill = whole.fill;
  spec.fill_scale = whole.fill_scale;
  spec.tokens = tokens;
  return {table, add(spec), whole.local.begin, runs_of(spec.tokens, whole.local)};
}

bool Catalogue::is_target(const Projection& projection) {
  linear_modules_.push_back(projection.module);
  return tuning_.lora && std::ranges::any_of(tuning_.lora->targets, [&](const std::string& target) {
           return target == all_linear ? !projection.is_head : names_module(target, projection.module);
         });
}

// The factor that touches the split side is split like the weight; the other is whole on every tensor rank.
void Catalogue::adapt(Linear& linear, const Projection& projection) {
  const LoraConfig& lora = *tuning_.lora;
  const LoraConfig::Shape shape = lora.shape_of(projection.module);
  const int64_t hidden = architecture_.hidden;
  const bool narrows = linear.way == Linear::Way::narrows;
  const Range wide = linear.segments.back().span;

  auto& adapted = decoder_.adapted_modules;
  if (adapted.empty() || adapted.back() != projection.module) {
    adapted.push_back(projection.module);
    ParamSpec a = narrows ? split_rows(projection, ".lora_A.weight", shape.rank)
                          : replicated(projection.module + ".lora_A.weight", {shape.rank, hidden});
    if (narrows) transpose_source(a);
    a.adapter = true;
    a.input_down_rows = narrows;
    a.fill = Fill::uniform;
    a.fill_scale = 1 / std::sqrt(static_cast<float>(narrows ? projection.width : hidden));
    linear.adapters.push_back({.a = add(a),
                               .span = narrows ? wide : Range{0, hidden},
                               .scale = shape.scale(),
                               .dropout = static_cast<float>(lora.dropout),
                               .dropout_site = Random(0, Purpose::dropout).fork(projection.module).bits(0),
                               .first_column = static_cast<uint32_t>(narrows ? a.local.begin : 0),
                               .ranks = Range{0, shape.rank}.shifted(linear.ranks())});
  }
  ParamSpec b = narrows ? replicated(projection.module + ".lora_B.weight", {hidden, shape.rank})
                        : split_rows(projection, ".lora_B.weight", shape.rank);
  b.adapter = true;
  b.input_down_rows = narrows;
  linear.adapters.back().b.push_back({add(b), narrows ? Range{0, hidden} : wide});
}

void Catalogue::finish_layer(std::unique_ptr<Layer> layer) {
  layer->parameters = std::exchange(of_layer_, {});
  for (const int param : layer->parameters) {
    const ParamSpec& spec = (*this)[param];
    if (layer->block >= 0 && !spec.is_vector())
      layer->flops_per_token += 2 * static_cast<double>(active_size(spec, architecture_));
  }
  decoder_.layers.push_back(std::move(layer));
}

void Catalogue::apply_globs(const char* key, const std::vector<std::string>& globs, bool trained) {
  for (const std::string& glob : globs) {
    bool matched = false;
    for (ParamSpec& spec : decoder_.parameters) {
      if (fnmatch(glob.c_str(), spec.tensor.c_str(), 0) != 0) continue;
      spec.trained = trained;
      matched = true;
    }
    if (matched) continue;
    std::vector<std::string> names;
    names.reserve(decoder_.parameters.size());
    for (const ParamSpec& spec : decoder_.parameters) names.push_back(spec.tensor);
    throw SettingError(key, "has \"{}\", which matches no tensor; the nearest name is {}, and they run from {} to {}",
                       glob, nearest(glob, names), names.front(), names.back());
  }
}

void Catalogue::pad_frozen_weights() {
  for (const auto& layer : decoder_.layers) {
    for (const Linear* linear : layer->projections()) {
      const auto spec = [&](const Linear::Segment& s) -> ParamSpec& { return decoder_.parameters[s.weight]; };
      if (std::ranges::any_of(linear->segments, &ParamSpec::trained, spec)) continue;
      for (const Linear::Segment& s : linear->segments) spec(s).padding = linear->wanted_padding(architecture_.hidden);
    }
  }
}

Decoder Catalogue::finish() {
  for (const std::string& target : tuning_.lora ? tuning_.lora->targets : std::vector<std::string>{}) {
    if (target == all_linear ||
        std::ranges::any_of(linear_modules_, [&](auto& m) { return names_module(target, m); })) {
      continue;
    }
    std::vector<std::string> choices{std::string(all_linear)};
    for (const std::string& module : linear_modules_) {
      const std::string last = module.substr(module.rfind('.') + 1);
      if (std::ranges::find(choices, last) == choices.end()) choices.push_back(last);
    }
    throw SettingError("lora.targets", "has \"{}\", which names no linear module; use {}", target, list_of(choices));
  }
  apply_globs("train.freeze", tuning_.freeze, false);
  apply_globs("train.unfreeze", tuning_.unfreeze, true);
  check_expert_adapters();
  if (tuning_.trains && std::ranges::none_of(decoder_.parameters, &ParamSpec::trained)) {
    throw SettingError("train.freeze", "freezes every tensor; narrow it, or make exceptions with train.unfreeze");
  }
  for (ParamSpec& spec : decoder_.parameters) {
    spec.quantised = spec.quantised && !spec.trained;
    spec.tuned = spec.trained;
    spec.trained = spec.trained && tuning_.trains;
  }
  if (tuning_.trains) pad_frozen_weights();
  return std::move(decoder_);
}

}  // namespace trainer
