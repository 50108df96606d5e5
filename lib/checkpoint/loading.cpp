#include "checkpoint/loading.h"

#include <algorithm>
#include <sstream>

#include "base/meter.h"

namespace trainer {
namespace {

uint8_t nearest_code(float value) {
  static constexpr auto midpoints = [] {
    std::array<float, 15> between{};
    for (int code = 0; code < 15; ++code) between.at(code) = (op::nf4_level(code) + op::nf4_level(code + 1)) / 2;
    return between;
  }();
  int code = 0;
  for (const float midpoint : midpoints) code += value > midpoint ? 1 : 0;
  return static_cast<uint8_t>(code);
}

/// Quantises whole blocks. `scales` has a row for each row of `values`, or one for each 64.
void quantise(const Tensor& values, const Tensor& codes, const Tensor& scales) {
  const bool along_rows = scales.rows == values.rows;
  const auto scale = [&](int64_t row, int64_t col) -> float& {
    return along_rows ? scales.at<float>(row, col / op::nf4_block) : scales.at<float>(row / op::nf4_block, col);
  };
  std::fill_n(&scales.at<float>(0, 0), scales.size(), 0.0F);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < values.cols; ++col)
      scale(row, col) = std::max(scale(row, col), std::abs(values.at<float>(row, col)));
  }
  const auto code = [&](int64_t row, int64_t col) {
    return nearest_code(values.at<float>(row, col) * (1 / std::max(scale(row, col), 1e-38F)));
  };
  for (int64_t row = 0; row < codes.rows; ++row) {
    for (int64_t col = 0; col < codes.cols; ++col)
      codes.at<uint8_t>(row, col) = code(row, col) | code(row, col + codes.cols) << 4;
  }
}

/// Reads and quantises those bands of rows whose codes or scales lie in the slice.
void load_quantised(const Slice& slice, const ParamSpec& spec, const ParamSource& source, Staging& staging) {
  const Nf4Layout layout(spec);
  const int64_t band = round_up(ceil_div(Staging::slab, spec.cols), op::nf4_block);
  const int64_t rows_per_scale = layout.rows / layout.scale_rows;
  std::vector<std::byte> bytes(layout.bytes());
  std::vector<float> values;
  const auto is_wanted = [&](const Tensor& part) {
    return !Range{0, part.bytes()}.shifted(part.data - bytes.data()).overlap(slice.elements).empty();
  };
  for (int64_t first = 0; first < layout.rows; first += band) {
    const Range rows{first, std::min(first + band, layout.rows)};
    const Tensor codes = layout.codes(bytes.data()).row_range(rows);
    const Tensor scales =
        layout.scales(bytes.data()).row_range({rows.begin / rows_per_scale, rows.end / rows_per_scale});
    if (!is_wanted(codes) && !is_wanted(scales)) continue;
    values.resize(rows.size() * spec.cols);
    source(spec, Range{0, std::ssize(values)}.shifted((spec.local.begin + first) * spec.cols), values.data());
    quantise(Tensor::dense(values.data(), DType::fp32, rows.size(), spec.cols), codes, scales);
  }
  staging.write_bytes(slice, bytes.data());
}

/// A quantised slice counts bytes, of about two weights each.
int64_t weights_held(const Store& store) {
  int64_t count = 0;
  for (const int unit : store.units()) {
    for (const Part::Kind kind : Part::kinds) {
      for (const Slice& slice : store.slices(unit, kind))
        count += (kind == Part::quantised ? 2 : 1) * slice.elements.size();
    }
  }
  return count;
}

}  // namespace

void load_weights(Store& store, std::span<const ParamSpec> parameters, const ParamSource& source, Device& device,
                  const Kernels& kernels, const Ranks& ranks) {
  ranks.together([&] {
    Staging staging(device, kernels);
    Meter meter("Loading", weights_held(store), "weights");
    for (const int unit : store.units()) {
      for (const Part::Kind kind : {Part::trained, Part::frozen}) {
        for (const Slice& slice : store.slices(unit, kind)) {
          staging.write(slice, Field::master, [&](Range elements, float* out) {
            source(parameters[slice.param], elements, out);
            meter.add(elements.size());
          });
        }
      }
      for (const Slice& slice : store.slices(unit, Part::quantised)) {
        load_quantised(slice, parameters[slice.param], source, staging);
        meter.add(2 * slice.elements.size());
      }
    }
  });
  for (const int unit : store.units()) {
    for (const Part::Kind kind : Part::kinds) store.publish(unit, kind);
  }
  device.transfer().synchronize();
}

ParamSource gathering_source(const Store& store, std::span<const ParamSpec> parameters, Field field, Staging& staging,
                             const Ranks& ranks) {
  struct Owner {
    int rank;
    Slice slice;  // with its tensors on that rank only
  };
  std::map<std::string, std::vector<Owner>> owners;
  std::ostringstream mine;
  for (const int unit : store.units()) {
    for (const Slice& slice : store.owned_slices(unit)) {
      owners[parameters[slice.param].name()].push_back({ranks.rank(), slice});
      mine << slice.param << ' ' << slice.elements.begin << ' ' << slice.elements.end << ' ';
    }
  }
  const std::vector<std::string> lists = ranks.gather(mine.str());
  for (int rank = 1; ranks.leads() && rank < ranks.size(); ++rank) {
    std::istringstream list(lists[rank]);
    for (Slice slice; list >> slice.param >> slice.elements.begin >> slice.elements.end;) {
      owners[parameters[slice.param].name()].push_back({rank, slice});
    }
  }

  return [owners, field, &staging, ranks](const ParamSpec& spec, Range elements, float* out) {
    if (!owners.contains(spec.name())) return;
    for (const auto& [rank, whole] : owners.at(spec.name())) {
      const Range common = whole.elements.overlap(elements);
      if (common.empty()) continue;
      std::vector<float> outgoing(ranks.leads() ? 0 : common.size());
      float* place = ranks.leads() ? out + (common.begin - elements.begin) : outgoing.data();
      if (rank == ranks.rank()) staging.read(whole.narrowed(common), field, place);
      const Message message{ranks.leads() ? Message::Way::in : Message::Way::out, ranks.leads() ? rank : 0, place,
                            common.size() * 4};
      if (rank > 0) ranks.exchange({&message, 1});
    }
  };
}

}  // namespace trainer
