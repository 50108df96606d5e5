#include "model/decoder.h"

#include <algorithm>

#include "base/error.h"
#include "model/catalogue.h"
#include "model/ends.h"
#include "model/experts/mixture_layer.h"
#include "model/mixers/attention.h"
#include "model/mixers/chunked_mlp.h"
#include "model/mixers/mlp.h"
#include "model/sublayer.h"

namespace trainer {
namespace {

void check_degree(const Architecture& model, int degree) {
  const auto fits = [&](int64_t d) { return model.splits_heads(d) && d <= model.mlp && d <= model.vocabulary; };
  if (fits(degree)) return;
  std::vector<std::string> fitting;
  for (int64_t d = 1; d <= model.heads; ++d) {
    if (fits(d)) fitting.push_back(std::to_string(d));
  }
  const bool blames_queries = model.heads % degree != 0 || model.kv_heads == model.heads;
  throw SettingError("parallel.tensor", "is {}, which does not divide {} {} heads; use {}", degree,
                     blames_queries ? model.heads : model.kv_heads, blames_queries ? "attention" : "key and value",
                     list_of(fitting));
}

void check_expert_degree(const Mixture& mixture, const Cut& cut) {
  if (mixture.experts == 0 && cut.expert_degree > 1)
    throw SettingError("parallel.expert", "is {}, but the model has no experts; remove the key", cut.expert_degree);
  if (mixture.experts == 0 || cut.tensor_degree * cut.expert_degree <= mixture.experts) return;
  throw SettingError(cut.expert_degree > 1 ? "parallel.expert" : "parallel.tensor",
                     "is too large: tensor {} x expert {} ranks would split a block's {} experts; use at most as many",
                     cut.tensor_degree, cut.expert_degree, mixture.experts);
}

/// Puts the layers together from a family's choices.
class Builder {
 public:
  Builder(const Architecture& model, const Tuning& tuning, const Cut& cut)
      : model_(model),
        names_(model.names),
        dropout_(static_cast<float>(tuning.dropout)),
        preference_(tuning.preference),
        cut_(cut),
        catalogue_(model, tuning, cut) {}

  Decoder build() {
    const int embedding = add_embedding();
    for (int64_t block = 0; block < model_.layers; ++block) add_block(block);
    add_head(embedding);
    return catalogue_.finish();
  }

 private:
  int add_embedding() {
    auto layer = std::make_unique<Embedding>();
    const auto table = [&](const std::string& module, int64_t rows, bool per_token) {
      const int weight = catalogue_.table(module, rows, per_token);
      return Embedding::Table{weight, catalogue_[weight].local.begin};
    };
    layer->name = "embedding";
    layer->block = -1;
    layer->dropout = dropout_;
    layer->scale = static_cast<float>(model_.embedding_scale);
    layer->tokens = table(names_.embedding, model_.vocabulary, true);
    if (model_.positions == Positions::learned) layer->positions = table(names_.positions, model_.context, false);
    const int tokens = layer->tokens.weight;
    embedding_rows_ = layer->token_rows = catalogue_.token_rows(tokens, false);
    catalogue_.finish_layer(std::move(layer));
    return tokens;
  }

  void add_block(int64_t block) {
    prefix_ = format_text("{}.{}.", names_.blocks, block);
    const bool parallel = model_.residual != Residual::serial;
    const bool halved = !parallel || cut_.halve_parallel_blocks || block < cut_.chunked_blocks;

    auto sublayer = start_sublayer(block, halved ? "attention" : "block", 1);
    const Normalizer first_norm = block_norm(names_.norm1);
    sublayer->entries.push_back({first_norm});
    add_attention(*sublayer);
    sublayer->exit_norm = block_norm(names_.after_attention);
    if (halved) {
      sublayer->output_planes = parallel ? 2 : 1;
      catalogue_.finish_layer(std::move(sublayer));
      if (model_.blocks.at(block).has_experts) return add_experts(block);
      // The halves of a parallel block share one mask, as they do when it is whole.
      sublayer = start_sublayer(block, "mlp", parallel ? 1 : 2);
      sublayer->input_planes = parallel ? 2 : 1;
    }
    if (model_.residual != Residual::parallel_tied) {
      sublayer->entries.push_back({block_norm(names_.norm2)});
    } else if (halved) {
      sublayer->entries.push_back({first_norm});
      catalogue_.share(first_norm.weight);
      catalogue_.share(first_norm.bias);
    }
    add_mlp(*sublayer);
    sublayer->exit_norm = block_norm(names_.after_mlp);
    catalogue_.finish_layer(std::move(sublayer));
  }

  std::unique_ptr<Sublayer> start_sublayer(int64_t block, std::string_view kind, int site) const {
    auto sublayer = std::make_unique<Sublayer>();
    sublayer->name = format_text("{} {}", kind, block);
    sublayer->block = block;
    sublayer->scale = static_cast<float>(model_.residual_scale);
    sublayer->dropout = dropout_;
    sublayer->dropout_site = 2 * block + site;
    return sublayer;
  }

  Normalizer block_norm(const std::string& module) {
    return module.empty() ? Normalizer{.width = model_.hidden} : catalogue_.norm(prefix_ + module, model_.hidden);
  }

  Projection plain(const std::string& module, int64_t width, bool has_bias) const {
    return {.module = prefix_ + module, .width = width, .stored_width = width, .has_bias = has_bias};
  }

  Projection qkv_part(int which) const {
    const int64_t size = model_.head_size;
    const std::array widths{model_.heads * size, model_.kv_heads * size, model_.kv_heads * size};
    const std::array modules{&names_.query, &names_.key, &names_.value};
    Projection projection = plain(*modules[which], widths[which], model_.qkv_bias);
    if (names_.query == names_.key) {
      const auto [stated_groups, values_before_keys] = model_.fused_qkv;
      const int64_t groups = stated_groups == FusedQkv::one_a_key_head ? model_.kv_heads : stated_groups;
      const int place = which > 0 && values_before_keys ? 3 - which : which;
      projection.part = std::string(1, "qkv"[which]);
      projection.stored_width = widths[0] + widths[1] + widths[2];
      projection.source = {.offset = place == 0 ? 0 : (widths[0] + (place - 1) * widths[1]) / groups,
                           .group = widths[which] / groups,
                           .period = projection.stored_width / groups};
    }
    // Scores don't change when Q and K are permuted alike, so one rotary kernel serves both conventions.
    if (model_.positions == Positions::rotary_pairs && which < 2) {
      projection.source.head_size = size;
      projection.source.pairs = model_.rotary_pairs();
    }
    return projection;
  }

  /// This rank's norms of Q or K, which has `heads` heads over all ranks.
  std::vector<Normalizer> head_norms(const std::string& module, int64_t heads) {
    const QkNorm kind = model_.qk_norm;
    if (kind == QkNorm::none) return {};
    if (kind != QkNorm::own_weights)
      return {catalogue_.norm(prefix_ + module, (kind == QkNorm::whole ? heads : 1) * model_.head_size, kind)};
    const int64_t first = heads * cut_.tensor_rank / cut_.tensor_degree;
    std::vector<Normalizer> own;
    for (int64_t head = 0; head < heads; ++head) {
      const Normalizer norm = catalogue_.norm(format_text("{}{}.{}", prefix_, module, head), model_.head_size, kind);
      if (head >= first && head < first + ceil_div(heads, cut_.tensor_degree)) own.push_back(norm);
    }
    return own;
  }

  void add_attention(Sublayer& sublayer) {
    auto& attention = sublayer.add_mixer<SelfAttention>();
    attention.block = sublayer.block;
    attention.heads = model_.heads / cut_.tensor_degree;
    attention.kv_heads = model_.kv_heads_of_one(cut_.tensor_degree);
    attention.sharers = ceil_div(cut_.tensor_degree, model_.kv_heads);
    attention.head_size = model_.head_size;
    const Block& block = model_.blocks.at(sublayer.block);
    const int64_t rotated = 2 * model_.rotary_pairs();
    attention.window = block.window;
    if (block.rotary >= 0) attention.rotary = Range{0, rotated}.shifted(block.rotary * rotated);
    attention.query_scale = static_cast<float>(model_.query_scale);
    attention.soft_cap = static_cast<float>(model_.score_cap);
    for (int which = 0; which < 3; ++which) {
      attention.biases[which] = catalogue_.attach(sublayer.entries.back().projection, qkv_part(which));
    }
    attention.norms = {head_norms(names_.query_norm, model_.heads), head_norms(names_.key_norm, model_.kv_heads)};
    attention.norms_are_whole = model_.qk_norm == QkNorm::whole;
    const int64_t width = model_.heads * model_.head_size;
    sublayer.exit_biases[0] =
        catalogue_.attach(sublayer.exit, plain(names_.attention_out, width, model_.attention_out_bias));
  }

  Projection gated_part(int which) const {
    Projection projection = plain(which == 0 ? names_.gate : names_.up, model_.mlp, model_.mlp_bias);
    if (names_.gate != names_.up) return projection;
    projection.part = which == 0 ? "gate" : "up";
    projection.stored_width = 2 * model_.mlp;
    projection.source.offset = which * model_.mlp;
    return projection;
  }

  op::Curve curve() const {
    return model_.activation == Activation::silu       ? op::Curve::silu
           : model_.activation == Activation::gelu_erf ? op::Curve::gelu_erf
                                                       : op::Curve::gelu_tanh;
  }

  void add_mlp(Sublayer& sublayer) {
    auto& mlp = sublayer.add_mixer<Mlp>();
    Linear& entry = sublayer.entries.back().projection;
    mlp.gated = model_.is_gated();
    mlp.curve = curve();
    mlp.width = even_part(model_.mlp, cut_.tensor_degree, cut_.tensor_rank).size();
    mlp.biases[0] = catalogue_.attach(entry, mlp.gated ? gated_part(0) : plain(names_.up, model_.mlp, model_.mlp_bias));
    if (mlp.gated) mlp.biases[1] = catalogue_.attach(entry, gated_part(1));
    sublayer.exit_biases[1] = catalogue_.attach(sublayer.exit, plain(names_.down, model_.mlp, model_.mlp_bias));
  }

  void add_experts(int64_t block) {
    auto layer = std::make_unique<MixtureLayer>();
    layer->name = format_text("experts {}", block);
    layer->block = block;
    layer->dropout = dropout_;
    layer->dropout_site = 2 * block + 2;
    layer->norm = block_norm(names_.norm2);
    catalogue_.declare_experts(*layer, prefix_, curve());
    catalogue_.finish_layer(std::move(layer));
  }

  void add_head(int embedding) {
    auto head = std::make_unique<Head>();
    head->name = "head";
    head->block = model_.layers;
    head->output_planes = 0;
    head->loss = make_loss(preference_);
    head->vocabulary = model_.vocabulary;
    head->logit_scale = static_cast<float>(model_.logit_scale);
    head->logit_cap = static_cast<float>(model_.logit_cap);
    head->first = catalogue_[embedding].local.begin;
    head->norm = catalogue_.norm(names_.final_norm, model_.hidden);
    head->bias = catalogue_.attach(head->projection, {.module = names_.head,
                                                      .width = model_.vocabulary,
                                                      .stored_width = model_.vocabulary,
                                                      .has_bias = model_.head_bias,
                                                      .shared_weight = model_.tied ? embedding : -1,
                                                      .is_head = true});
    head->token_rows = model_.tied ? embedding_rows_ : catalogue_.token_rows(head->projection.segments[0].weight, true);
    if (model_.tied) catalogue_.share(embedding_rows_.rows);
    catalogue_.finish_layer(std::move(head));
  }

  const Architecture& model_;
  const ModuleNames& names_;
  float dropout_;
  std::optional<PreferenceConfig> preference_;
  Cut cut_;
  Catalogue catalogue_;
  std::string prefix_;
  TokenRows embedding_rows_;
};

}  // namespace

int Decoder::first_trained_layer() const {
  const auto trains = [&](const auto& layer) {
    return std::ranges::any_of(layer->parameters, [&](int param) { return parameters[param].trained; });
  };
  return static_cast<int>(std::ranges::find_if(layers, trains) - layers.begin());
}

Decoder build_decoder(const Architecture& architecture, const Tuning& tuning, const Cut& cut) {
  check_degree(architecture, cut.tensor_degree);
  check_expert_degree(architecture.mixture, cut);
  Decoder decoder = Builder(architecture, tuning, cut).build();
  chunk_mlps(decoder, cut);
  return decoder;
}

}  // namespace trainer
