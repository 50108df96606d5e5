#pragma once

#include "report/metrics.h"

namespace trainer {

/// An event file for TensorBoard: protocol buffers in TFRecord frames.
class EventFile {
 public:
  /// By its name, which is like that of no other writer's.
  static bool is_one(const fs::path& path);

  /// Starts the next file of `folder`, and empties those that this class wrote there before. A TensorBoard that has
  /// read them is told to forget them.
  EventFile(const fs::path& folder, double wall_time);

  /// It may stay in a buffer until `flush`.
  void add(const MetricsRow& row, double wall_time);
  void flush();

 private:
  void add_event(double wall_time, int64_t step, const std::string& content);

  File file_;
  int64_t size_ = 0;
  std::string buffer_;
};

}  // namespace trainer
