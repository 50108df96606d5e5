#pragma once

#include "device/replayer.h"
#include "engine/engine.h"

namespace trainer {

/// Several texts' way through an engine, on any layout. Each has a slot in a cache of keys and values. Collective.
///
/// An engine that trains keeps the cache in its spare memory, so it must not train meanwhile. There may then be fewer
/// slots than were asked for. If not even one fits on every rank, each pass reads whole texts instead. For any other
/// engine the cache is allocated.
class Continuation : private ForwardHooks {
 public:
  struct Size {
    int64_t slots = 1;
    int64_t length = 0;  ///< the most tokens of a text
  };

  /// The logits of the token that follows a slot's text. They are the caller's until the next pass.
  struct Next {
    int64_t slot;
    std::span<float> logits;
  };

  /// The device's memory that it takes.
  static int64_t bytes(const RankPlan& plan, Size size);

  /// `replayer` is the compute stream of a lone rank, or null. With it, a pass of one token for each text reads all its
  /// indices on the device. If such a pass is one run of kernels, as it is with resident weights, the engine runs the
  /// first two for each number of texts, and each later one is a single launch.
  Continuation(Engine& engine, Ranks ranks, Size size, Replayer* replayer = nullptr);
  Continuation(const Continuation&) = delete;
  Continuation& operator=(const Continuation&) = delete;
  ~Continuation() override { engine_.device().drain(); }

  bool is_cached() const { return static_cast<bool>(cache_); }
  int64_t slots() const { return std::ssize(slots_); }
  const std::vector<int32_t>& text(int64_t slot) const { return slots_[slot].text; }

  /// Gives a slot another text. The beginning that it shares with the last is not computed again.
  void begin(int64_t slot, const std::vector<int32_t>& text);
  void append(int64_t slot, int32_t token);
  /// One pass over as many waiting tokens as a micro-batch holds. Every rank gets the logits of the texts that the pass
  /// has read to their end.
  std::vector<Next> advance();

 private:
  struct Slot {
    std::vector<int32_t> text;
    int64_t cached = 0;
    bool waits = false;
  };

  /// What a pass reads of one text.
  struct Chunk {
    int64_t slot;
    Range tokens;
  };

  /// Each has room for a number for each token of a pass. The keys' boundaries take the room of two.
  enum class Index { counting, ids, positions, cache_rows, keys };

  void on_batch(Batch& batch) override;
  void on_attention(const Batch& batch, int64_t block, Attention& attention) override;
  void on_logits(const op::Logits& logits) override;

  void place_cache(Size size);
  void choose_chunks();
  bool is_long(const std::vector<int32_t>& text) const;
  void write_indices();
  void write_rotations();
  int32_t* on_host(Index index) const;
  Tensor on_device(Index index, int64_t count) const;
  void forward();
  void fetch_logits();
  std::vector<std::span<float>> all_logits(int64_t rows);

  Engine& engine_;
  Ranks ranks_;
  Replayer* replayer_;
  int64_t length_;
  Range blocks_;  ///< of this rank's stage
  Buffer own_memory_, host_indices_, host_rotations_, host_logits_;
  Tensor cache_;    ///< for each of those blocks its keys, then its values
  Tensor indices_;  ///< a row for each Index
  /// A row for each token of a pass, if the rotary frequencies of some texts depend on their length; else absent.
  Tensor rotations_;
  std::vector<Slot> slots_;

  // Of the pass.
  std::vector<Chunk> chunks_;
  bool replays_ = false;
  Tensor logits_;   ///< this rank's part of the last chunk of rows, in the arena; absent on a rank that has none
  Tensor fetched_;  ///< the rows so far, on the host
  std::vector<float> gathered_;

  std::function<void()> graph_;
  int64_t graph_texts_ = 0;
};

}  // namespace trainer
