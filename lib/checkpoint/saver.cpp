#include "checkpoint/saver.h"

#include <bit>
#include <sstream>

#include "checkpoint/history.h"
#include "weights/safetensors.h"

namespace trainer {
namespace {

bool are_finite(std::span<const float> values) {
  // Adding one to an exponent of all ones carries into the sign bit. Unlike std::isfinite, this vectorises.
  uint32_t carries = 0;
  for (const float value : values) carries |= (std::bit_cast<uint32_t>(value) & 0x7F800000U) + 0x00800000U;
  return carries >> 31 == 0;
}

std::string to_report(const Checksums& sums) {
  std::string report = std::to_string(sums.bytes);
  for (const std::string& block : sums.blocks) report += ' ' + block;
  return report;
}

Checksums from_report(const std::string& report) {
  Checksums sums;
  std::istringstream words(report);
  words >> sums.bytes;
  for (std::string block; words >> block;) sums.blocks.push_back(block);
  return sums;
}

}  // namespace

Saver::Saver(Setup setup, Store& store, Device& device, const Kernels& kernels, Ranks ranks)
    : setup_(std::move(setup)), store_(store), ranks_(std::move(ranks)), staging_(device, kernels.on(device.save())) {}

Saver::~Saver() {
  abandoned_ = true;
  if (work_.valid()) work_.wait();
  std::error_code ignored;
  if (is_busy() && ranks_.leads()) fs::remove_all(hidden_, ignored);
}

void Saver::start(CheckpointInfo info) {
  finish();
  info_ = std::move(info);
  hidden_ = ranks_.broadcast(temporary_beside(checkpoint_path(setup_.folder, info_.step)));
  std::vector<UnitShare> units;
  for (const int unit : store_.units()) {
    units.push_back({.slices = store_.owned_slices(unit)});
    store_.reserve_for_reading(unit, units.back().read.get_future());
  }
  phase_ = Phase::writing;
  work_ = std::async(std::launch::async, &Saver::write_part, this, std::move(units));
}

void Saver::write_part(std::vector<UnitShare> units) {
  const auto visit = [&](const UnitShare& unit, const auto& take) {
    for (const Field field : std::span(saved_fields).first(1 + setup_.moments)) {
      for (const Slice& slice : unit.slices) take(field, slice, setup_.parameters[slice.param]);
    }
  };
  std::vector<TensorDeclaration> tensors;
  for (const UnitShare& unit : units) {
    visit(unit, [&](Field field, const Slice& slice, const ParamSpec& spec) {
      const std::string name = format_text("{}@{}", saved_name(field, spec), slice.elements.begin);
      tensors.push_back({name, type_of(slice, field), {slice.elements.size()}});
    });
  }
  fs::create_directories(hidden_);
  CheckedWriter writer(hidden_ / part_name(ranks_.rank()));
  const SafetensorsLayout layout = lay_out_safetensors(tensors);
  ensure(std::ranges::is_sorted(layout.offsets), "a part's tensors lie in the order in which they are read");
  writer.append(layout.header);
  for (UnitShare& unit : units) {
    visit(unit, [&](Field field, const Slice& slice, const ParamSpec& /*spec*/) { write_slice(writer, slice, field); });
    unit.read.set_value();
  }
  report_ = to_report(writer.finish());
}

void Saver::write_slice(CheckedWriter& writer, const Slice& slice, Field field) {
  // The values go into the writer's block in runs that stay in the cache for the check; fp32 ones go straight there.
  constexpr int64_t run = int64_t{1} << 17;
  const DType type = type_of(slice, field);
  if (type != DType::fp32) widened_.resize(run);
  for (int64_t next = slice.elements.begin; next < slice.elements.end;) {
    if (abandoned_) throw Error("the run has ended");
    const std::span<char> room = writer.room();
    const int64_t count = std::min({run, std::ssize(room) / size_of(type), slice.elements.end - next});
    float* values = type == DType::fp32 ? reinterpret_cast<float*>(room.data()) : widened_.data();
    staging_.read(slice.narrowed({next, next + count}), field, values);
    if (!are_finite({values, values + count})) {
      throw Error("{} is no longer finite; {}", setup_.parameters[slice.param].name(), setup_.remedy);
    }
    if (type != DType::fp32) convert(values, DType::fp32, room.data(), type, count);
    writer.advance(count * size_of(type));
    next += count;
  }
}

void Saver::commit(const std::vector<std::string>& reports) const {
  std::vector<Checksums> parts;
  std::ranges::transform(reports, std::back_inserter(parts), from_report);
  write_manifest(hidden_, info_, parts);
  setup_.before_commit();
  publish(hidden_, checkpoint_path(setup_.folder, info_.step));
  prune_checkpoints(setup_.folder, setup_.keep);
}

void Saver::advance() {
  ranks_.together([&] {
    try {
      if (work_.valid()) work_.get();
    } catch (const std::exception& error) {
      throw Error("cannot save step {}: {}. Earlier checkpoints are untouched", info_.step, error.what());
    }
  });
  phase_ = phase_ == Phase::writing ? Phase::committing : Phase::idle;
  if (phase_ == Phase::idle) return;
  std::vector<std::string> reports = ranks_.gather(report_);
  if (ranks_.leads()) work_ = std::async(std::launch::async, &Saver::commit, this, std::move(reports));
}

void Saver::poll() {
  if (!is_busy()) return;
  const bool working = work_.valid() && work_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (ranks_.largest({working ? 1 : 0}).front() == 0) advance();
}

void Saver::finish() {
  while (is_busy()) advance();
}

}  // namespace trainer
