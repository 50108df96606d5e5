// Collectives made of plain messages. MPI's own reductions are several times slower on one host, know no 16-bit types,
// and promise no order of summation.

#include <array>
#include <cstring>

#include "comm/group.h"

namespace trainer {
namespace {

/// What one round of a reduction receives from all peers together: about the size of a core's cache.
constexpr int64_t round_bytes = int64_t{4} << 20;

/// `out` may be one of the `terms`.
template <class Sum>
void sum_in_order(std::byte* out, std::span<const std::byte* const> terms, DType type, int64_t count) {
  constexpr DType sum_type = sizeof(Sum) == 8 ? DType::fp64 : DType::fp32;
  constexpr int64_t block = 1024;
  std::array<Sum, block> partial{};
  std::array<Sum, block> widened{};
  for (int64_t done = 0; done < count; done += block) {
    const int64_t n = std::min(block, count - done);
    const int64_t offset = done * size_of(type);
    const auto values_of = [&](const std::byte* term, Sum* room) {
      if (type != sum_type) convert(term + offset, type, room, sum_type, n);
      return type != sum_type ? room : reinterpret_cast<const Sum*>(term + offset);
    };
    const Sum* earlier = values_of(terms.front(), partial.data());
    for (size_t t = 1; t < terms.size(); ++t) {
      const Sum* values = values_of(terms[t], widened.data());
      Sum* sum = type == sum_type && t + 1 == terms.size() ? reinterpret_cast<Sum*>(out + offset) : partial.data();
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) sum[i] = earlier[i] + values[i];
      earlier = sum;
    }
    if (static_cast<const void*>(earlier) != out + offset) convert(earlier, sum_type, out + offset, type, n);
  }
}

class MpiGroup : public Group {
 public:
  explicit MpiGroup(Ranks ranks) : Group(ranks.rank(), ranks.size()), ranks_(std::move(ranks)) {}

  void all_gather(Stream& stream, const Tensor& whole, const Tensor& part) override {
    stream.launch(collective("all_gather", whole), [=, this] { gather(whole.flat(), part.flat()); });
  }
  void reduce_scatter(Stream& stream, const Tensor& part, const Tensor& whole) override {
    stream.launch(collective("reduce_scatter", whole), [=, this] { reduce(part.flat(), whole.flat()); });
  }
  void all_reduce(Stream& stream, const Tensor& tensor) override {
    stream.launch(collective("all_reduce", tensor), [whole = tensor.flat(), this] {
      reduce(part_of(whole, rank()), whole);
      gather(whole, part_of(whole, rank()));
    });
  }
  void all_to_all(Stream& stream, const Tensor& out, const Tensor& in) override {
    stream.launch(collective("all_to_all", in),
                  [=, this] { collect(out, [&](int member) { return part_of(in, member); }); });
  }
  void send(Stream& stream, const Tensor& tensor, int peer) override { move(stream, Message::Way::out, tensor, peer); }
  void receive(Stream& stream, const Tensor& tensor, int peer) override {
    move(stream, Message::Way::in, tensor, peer);
  }

 private:
  void move(Stream& stream, Message::Way way, const Tensor& tensor, int peer) {
    stream.launch(
        collective(way == Message::Way::out ? "send" : "receive", tensor),
        [message = Message{way, peer, tensor.data, tensor.bytes()}, this] { ranks_.exchange({&message, 1}); });
  }

  void gather(const Tensor& whole, const Tensor& part) {
    collect(whole, [&](int /*member*/) { return part; });
  }

  /// Each member's part of `whole` becomes what that member has for this rank.
  void collect(const Tensor& whole, const std::function<Tensor(int member)>& meant_for) {
    std::vector<Message> messages;
    for (int step = 1; step < size(); ++step) {
      const int from = (rank() + size() - step) % size();
      const int to = (rank() + step) % size();
      messages.push_back({Message::Way::in, from, part_of(whole, from).data, part_of(whole, from).bytes()});
      messages.push_back({Message::Way::out, to, meant_for(to).data, meant_for(to).bytes()});
    }
    ranks_.exchange(messages);
    const Tensor part = meant_for(rank());
    const Tensor place = part_of(whole, rank());
    if (place.data != part.data && part.size() > 0) std::memcpy(place.data, part.data, part.bytes());
  }

  void reduce(const Tensor& part, const Tensor& whole) {
    const int64_t width = size_of(whole.type);
    const int64_t chunk = std::max<int64_t>(round_bytes / width / size(), 4096);
    received_.resize(chunk * width * size());
    for (int64_t first = 0; first < ceil_div(whole.cols, size()); first += chunk) {
      const auto piece = [&](const Tensor& of) {
        return of.col_range(Range{first, first + chunk}.overlap({0, of.cols}));
      };
      const Tensor mine = piece(part_of(whole, rank()));
      std::vector<Message> messages;
      std::vector<const std::byte*> terms(size(), mine.data);
      for (int peer = 0; peer < size(); ++peer) {
        if (peer == rank()) continue;
        std::byte* slot = received_.data() + peer * chunk * width;
        const Tensor theirs = piece(part_of(whole, peer));
        messages.push_back({Message::Way::in, peer, slot, mine.bytes()});
        messages.push_back({Message::Way::out, peer, theirs.data, theirs.bytes()});
        terms[peer] = slot;
      }
      ranks_.exchange(messages);
      const auto sum = whole.type == DType::fp64 ? sum_in_order<double> : sum_in_order<float>;
      sum(piece(part).data, terms, whole.type, mine.cols);
    }
  }

  Ranks ranks_;
  std::vector<std::byte> received_;
};

}  // namespace

std::unique_ptr<Group> open_mpi_group(const Ranks& ranks) { return std::make_unique<MpiGroup>(ranks); }

}  // namespace trainer
