#include "generate/continuation.h"

#include <cstring>
#include <numeric>

#include "base/error.h"

namespace trainer {
namespace {

constexpr int64_t alignment = 256;

Range blocks_of(const RankPlan& plan) {
  const auto& layers = plan.decoder.layers;
  return Range{layers[plan.layers.begin]->block, layers[plan.layers.end - 1]->block + 1}.overlap(
      {0, plan.recipe.architecture.layers});
}

/// Each of the fillers that even out the tensor ranks' shares has a row after the last slot.
Tensor cache_shape(const RankPlan& plan, Continuation::Size size) {
  const Architecture& model = plan.recipe.architecture;
  const int64_t width = model.kv_heads_of_one(plan.layout.mesh.tensor) * model.head_size;
  const int64_t rows = size.slots * size.length + plan.layout.mesh.tensor - 1;
  return Tensor::dense(nullptr, plan.recipe.type, 2 * blocks_of(plan).size() * rows, width);
}

Tensor indices_shape(const RankPlan& plan) {
  constexpr int64_t rows = 6;
  return Tensor::dense(nullptr, DType::int32, rows, round_up(plan.micro_batch_tokens + 1, alignment));
}

Tensor rotations_shape(const RankPlan& plan, int64_t length) {
  const std::vector<Rotary>& rotaries = plan.recipe.architecture.rotaries;
  const bool has_long_texts = rotary_rows(rotaries, length) > length;
  return Tensor::dense(nullptr, DType::fp32, has_long_texts ? indices_shape(plan).cols : 0, rotary_columns(rotaries));
}

}  // namespace

int64_t Continuation::bytes(const RankPlan& plan, Size size) {
  return indices_shape(plan).bytes() + rotations_shape(plan, size.length).bytes() + cache_shape(plan, size).bytes();
}

Continuation::Continuation(Engine& engine, Ranks ranks, Size size, Replayer* replayer)
    : engine_(engine),
      ranks_(std::move(ranks)),
      replayer_(replayer),
      length_(size.length),
      blocks_(blocks_of(engine.rank_plan())) {
  const RankPlan& plan = engine.rank_plan();
  size.slots = std::min(size.slots, plan.micro_batch_tokens);
  slots_.resize(size.slots);
  place_cache(size);
  const int64_t stride = round_up(plan.recipe.architecture.vocabulary, alignment);
  host_logits_ = engine.device().allocate(slots() * stride * size_of(DType::fp32), Tier::pinned_host);
  if (!is_cached()) return;
  host_indices_ = engine.device().allocate(indices_.bytes(), Tier::pinned_host);
  if (rotations_) host_rotations_ = engine.device().allocate(rotations_.bytes(), Tier::pinned_host);
  std::iota(on_host(Index::counting), on_host(Index::ids), 0);
}

void Continuation::place_cache(Size size) {
  const RankPlan& plan = engine_.rank_plan();
  std::byte* memory = nullptr;
  if (plan.recipe.tuning.trains) {
    const std::span spare = engine_.spare_memory();
    while (size.slots > 0 && bytes(plan, size) > std::ssize(spare)) --size.slots;
    size.slots = -ranks_.largest({-size.slots}).front();
    if (size.slots == 0) return;
    slots_.resize(size.slots);
    memory = spare.data();
  } else {
    own_memory_ = engine_.device().allocate(bytes(plan, size), Tier::device);
    memory = own_memory_.get();
  }
  indices_ = indices_shape(plan);
  indices_.data = memory;
  cache_ = cache_shape(plan, size);
  rotations_ = rotations_shape(plan, size.length);
  if (rotations_.rows > 0) rotations_.data = memory + indices_.bytes();
  cache_.data = memory + indices_.bytes() + rotations_.bytes();
}

bool Continuation::is_long(const std::vector<int32_t>& text) const {
  return rotations_ && std::ssize(text) > longest_short(engine_.rank_plan().recipe.architecture.rotaries);
}

void Continuation::begin(int64_t slot, const std::vector<int32_t>& text) {
  ensure(!text.empty() && std::ssize(text) <= length_, "a slot has room for its text");
  Slot& own = slots_[slot];
  const int64_t shared =
      is_long(text) || is_long(own.text) ? 0 : std::ranges::mismatch(text, own.text).in1 - text.begin();
  own = {text, std::min({own.cached, shared, std::ssize(text) - 1}), true};
}

void Continuation::append(int64_t slot, int32_t token) {
  Slot& own = slots_[slot];
  ensure(std::ssize(own.text) < length_, "a slot has room for the token");
  const bool was_long = is_long(own.text);
  own.text.push_back(token);
  own.waits = true;
  // As in Transformers, longrope's keys are made anew when the text becomes long, and dynamic scaling's stay.
  if (is_long(own.text) && !was_long && engine_.rank_plan().recipe.architecture.rotaries.front().dynamic_factor == 0)
    own.cached = 0;
}

/// Single tokens go first, so that a long prompt holds no text up.
void Continuation::choose_chunks() {
  chunks_.clear();
  int64_t room = engine_.rank_plan().micro_batch_tokens;
  for (const bool singles : {true, false}) {
    for (int64_t slot = 0; slot < slots() && room > 0; ++slot) {
      const Slot& own = slots_[slot];
      const int64_t waiting = std::ssize(own.text) - own.cached;
      if (!own.waits || (waiting == 1) != singles || (!is_cached() && waiting > room)) continue;
      chunks_.push_back({slot, {own.cached, own.cached + std::min(waiting, room)}});
      room -= chunks_.back().tokens.size();
    }
  }
  ensure(!chunks_.empty(), "a text waits, and a pass has room for it");
  std::ranges::sort(chunks_, {}, &Chunk::slot);  // Attention wants its keys in order.
}

int32_t* Continuation::on_host(Index index) const {
  return reinterpret_cast<int32_t*>(host_indices_.get()) + static_cast<int64_t>(index) * indices_.cols;
}

Tensor Continuation::on_device(Index index, int64_t count) const {
  return Tensor::dense(indices_.address(static_cast<int64_t>(index)), DType::int32, 1, count);
}

void Continuation::write_indices() {
  std::vector<int32_t> starts, sizes;
  int64_t row = 0;
  const auto add_keys = [&](int64_t first, Range tokens) {
    starts.push_back(static_cast<int32_t>(first));
    sizes.push_back(static_cast<int32_t>(tokens.end));
    std::iota(on_host(Index::positions) + row, on_host(Index::positions) + row + tokens.size(), tokens.begin);
    std::iota(on_host(Index::cache_rows) + row, on_host(Index::cache_rows) + row + tokens.size(), first + tokens.begin);
    row += tokens.size();
  };
  for (const auto& [slot, tokens] : chunks_) {
    std::copy_n(text(slot).begin() + tokens.begin, tokens.size(), on_host(Index::ids) + row);
    add_keys(slot * length_, tokens);
  }
  int64_t end = slots() * length_;
  while (row % engine_.rank_plan().layout.mesh.tensor != 0) add_keys(end++, {0, 1});
  starts.push_back(static_cast<int32_t>(end));
  std::ranges::copy(sizes, std::ranges::copy(starts, on_host(Index::keys)).out);
  engine_.device().compute().copy(indices_.data, host_indices_.get(), indices_.bytes());
}

void Continuation::write_rotations() {
  const RankPlan& plan = engine_.rank_plan();
  std::vector<float> table;
  for (const auto& [slot, tokens] : chunks_)
    append_rotary_rows(table, plan.recipe.architecture.rotaries, tokens, std::ssize(text(slot)));
  table.resize(round_up(std::ssize(table), rotations_.cols * plan.layout.mesh.tensor));  // for the fillers
  std::ranges::copy(table, reinterpret_cast<float*>(host_rotations_.get()));
  engine_.device().compute().copy(rotations_.data, host_rotations_.get(), std::ssize(table) * size_of(DType::fp32));
}

void Continuation::on_batch(Batch& batch) {
  if (!is_cached()) return;
  const int64_t count = batch.sequences.count();
  const int32_t* sizes = on_host(Index::keys) + count + 1;
  batch.keys = {on_device(Index::keys, count + 1), on_host(Index::keys), *std::max_element(sizes, sizes + count), true};
  batch.positions = on_device(rotations_ ? Index::counting : Index::positions, batch.tokens);
  batch.rotary_table = rotations_;
  if (!replays_) return;
  // No operand of any kernel may depend on the tokens, their positions or another batch's words.
  batch.keys.on_host = nullptr;
  batch.keys.longest = length_;
  batch.ids = on_device(Index::ids, count);
  batch.sequences.on_device = on_device(Index::counting, count + 1);
  for (Tensor* rows : {&batch.scored, &batch.targets, &batch.serials, &batch.own_serials, &batch.scored_serials})
    *rows = on_device(Index::counting, count);
}

void Continuation::on_attention(const Batch& batch, int64_t block, Attention& attention) {
  if (!is_cached()) return;
  const int64_t rows = cache_.rows / (2 * blocks_.size());
  const op::Grouping places{on_device(Index::cache_rows, batch.tokens), on_device(Index::counting, batch.tokens),
                            on_device(Index::counting, batch.tokens + 1)};
  for (int64_t index = 2 * (block - blocks_.begin); Tensor* fresh : {&attention.k, &attention.v}) {
    const Tensor cache = cache_.row_range(Range{0, rows}.shifted(index++ * rows));
    engine_.kernels().run(op::Scatter{.table = cache, .x = *fresh, .groups = places, .overwrites = true});
    *fresh = cache;
  }
}

void Continuation::on_logits(const op::Logits& logits) {
  logits_ = logits.values;
  if (logits.bias) engine_.kernels().run(op::Combine{.out = logits_, .x = logits_, .bias = logits.bias});
  fetch_logits();
}

void Continuation::fetch_logits() {
  fetched_ = {host_logits_.get(), DType::fp32, fetched_.rows, logits_.cols, logits_.stride};
  engine_.device().compute().copy(fetched_.address(fetched_.rows), logits_.data,
                                  logits_.address(logits_.rows - 1, logits_.cols) - logits_.data);
  fetched_.rows += logits_.rows;
}

void Continuation::forward() {
  std::vector<Sequence> sequences;
  for (const auto& [slot, tokens] : chunks_) {
    Sequence& sequence = sequences.emplace_back();
    sequence.tokens.assign(text(slot).begin() + tokens.begin, text(slot).begin() + tokens.end);
    sequence.targets.assign(tokens.size(), -1);
    sequence.starts = {0};
    if (tokens.end == std::ssize(text(slot))) sequence.targets.back() = 0;  // Only a token with a target has logits.
  }
  engine_.evaluate(sequences, this);
  engine_.finish();
}

/// One tensor group has the logits, and its ranks have the vocabulary in order.
std::vector<std::span<float>> Continuation::all_logits(int64_t rows) {
  Tensor all = fetched_;
  if (ranks_.size() > 1 && rows > 0) {
    std::string own;
    for (int64_t row = 0; row < fetched_.rows; ++row)
      own.append(reinterpret_cast<const char*>(fetched_.address(row)), fetched_.cols * sizeof(float));
    const int64_t vocabulary = engine_.rank_plan().recipe.architecture.vocabulary;
    gathered_.resize(rows * vocabulary);
    all = Tensor::dense(gathered_.data(), DType::fp32, rows, vocabulary);
    int64_t col = 0;
    for (const std::string& part : ranks_.gather(own)) {
      const int64_t each = std::ssize(part) / rows;
      for (int64_t row = 0; row < rows; ++row) std::memcpy(all.address(row, col), part.data() + row * each, each);
      col += each / size_of(DType::fp32);
    }
  }
  std::vector<std::span<float>> logits(rows);
  for (int64_t row = 0; row < rows; ++row) logits[row] = {&all.at<float>(row, 0), static_cast<size_t>(all.cols)};
  return logits;
}

std::vector<Continuation::Next> Continuation::advance() {
  choose_chunks();
  const auto ends_text = [&](const Chunk& chunk) { return chunk.tokens.end == std::ssize(text(chunk.slot)); };
  const auto is_single = [&](const Chunk& chunk) { return chunk.tokens.size() == 1 && ends_text(chunk); };
  replays_ = replayer_ != nullptr && is_cached() && std::ranges::all_of(chunks_, is_single);
  fetched_.rows = 0;
  if (is_cached()) write_indices();
  if (rotations_) write_rotations();
  Stream& stream = engine_.device().compute();
  if (!replays_) {
    graph_ = nullptr;  // `logits_` is about to change.
    forward();
  } else if (graph_ && graph_texts_ == std::ssize(chunks_)) {
    stream.submit(graph_);
    fetch_logits();
  } else {
    graph_ = replayer_->perform_as_one([&] { forward(); });
    graph_texts_ = std::ssize(chunks_);
  }
  stream.synchronize();

  const std::vector logits = all_logits(std::ranges::count_if(chunks_, ends_text));
  std::vector<Next> next;
  for (const Chunk& chunk : chunks_) {
    Slot& own = slots_[chunk.slot];
    if (is_cached()) own.cached = chunk.tokens.end;
    own.waits = !ends_text(chunk);
    if (!own.waits) next.push_back({chunk.slot, logits[next.size()]});
  }
  return next;
}

}  // namespace trainer
