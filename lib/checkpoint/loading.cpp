#include "checkpoint/loading.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <sstream>

#include "base/meter.h"
#include "checkpoint/quantiser.h"

namespace trainer {
namespace {

/// Reads a run of a frozen parameter's elements as they rest, with zeros for the padding.
void read_padded(const ParamSpec& spec, const ParamSource& source, Range elements, float* out) {
  if (spec.padding == 0) return source(spec, elements, out);
  const int64_t stride = spec.cols + spec.padding;
  const auto unpadded = [&](int64_t place) { return place / stride * spec.cols + std::min(place % stride, spec.cols); };
  const Range values{unpadded(elements.begin), unpadded(elements.end)};
  if (!values.empty()) source(spec, values, out);
  // The last row moves first, so that none lands on one that has yet to move.
  for (int64_t row = (elements.end - 1) / stride; row >= elements.begin / stride; --row) {
    const Range own = Range{0, stride}.shifted(row * stride).overlap(elements);
    const Range held = Range{unpadded(own.begin), unpadded(own.end)}.shifted(-values.begin);
    float* to = out + (own.begin - elements.begin);
    std::memmove(to, out + held.begin, held.size() * sizeof(float));
    std::fill(to + held.size(), to + own.size(), 0.0F);
  }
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
    std::optional<Quantiser> quantiser;
    Meter meter("Loading", weights_held(store), "weights");
    for (const int unit : store.units()) {
      for (const Part::Kind kind : {Part::trained, Part::frozen}) {
        for (const Slice& slice : store.slices(unit, kind)) {
          staging.write(slice, Field::master, [&](Range elements, float* out) {
            read_padded(parameters[slice.param], source, elements, out);
            meter.add(elements.size());
          });
        }
      }
      for (const Slice& slice : store.slices(unit, Part::quantised)) {
        if (!quantiser) quantiser.emplace(device, kernels);
        quantiser->load(slice, parameters[slice.param], source);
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
