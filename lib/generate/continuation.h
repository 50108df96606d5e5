#pragma once

#include "device/replayer.h"
#include "engine/engine.h"

namespace trainer {

/// One sequence's way through an engine, on any layout, with a cache of its keys and values. Collective.
///
/// An engine that trains keeps the cache in its spare memory, so it must not train meanwhile. If that is too small on
/// any rank, each pass reads the whole text instead. For any other engine the cache is allocated.
class Continuation : private ForwardHooks {
 public:
  /// `length` is the most tokens. `replayer` is the compute stream of a lone rank, or null. With it, the steps of
  /// single tokens read their token and position on the device. If such a step is one run of kernels, as it is with
  /// resident weights, the engine runs the first two, and each later one is a single launch.
  Continuation(Engine& engine, Ranks ranks, int64_t length, Replayer* replayer = nullptr);
  Continuation(const Continuation&) = delete;
  Continuation& operator=(const Continuation&) = delete;
  ~Continuation() override { engine_.device().drain(); }

  bool is_cached() const { return static_cast<bool>(cache_); }
  int64_t room() const { return length_ - std::ssize(text_); }
  /// Returns the logits of the token that follows, on every rank.
  std::vector<float> append(const std::vector<int32_t>& tokens);

 private:
  /// All the indices that the kernels of one token's step read.
  struct Step {
    int32_t id, position;
    std::array<int32_t, 2> keys;  ///< their boundaries
    std::array<int32_t, 2> rows{0, 1};
  };

  int64_t past() const override { return past_; }
  void on_batch(Batch& batch) override;
  void on_attention(const Batch& batch, int64_t block, Attention& attention) override;
  void on_logits(const op::Logits& logits) override;

  bool replays() const { return replayer_ != nullptr && is_cached() && std::ssize(text_) == past_ + 1; }
  void forward();
  void replay();
  void fetch_logits();

  Engine& engine_;
  Ranks ranks_;
  Replayer* replayer_;
  int64_t length_;
  Range blocks_;  ///< of this rank's stage
  Buffer own_cache_, host_step_, device_step_, host_logits_;
  Tensor cache_;   ///< for each of those blocks its keys, then its values; zero where nothing was written
  Tensor logits_;  ///< this rank's part, in the arena; absent on a rank that has none
  std::vector<int32_t> text_;
  int64_t past_ = 0;  ///< tokens in the cache
  std::function<void()> graph_;
};

}  // namespace trainer
