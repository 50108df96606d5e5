#include "model/mixers/context.h"

#include <numeric>

namespace trainer {
namespace {

std::vector<Tensor*> inputs_of(AttentionBackward& work) {
  Attention& a = work.forward;
  if (work.d_out) return {&a.q, &a.k, &a.v, &a.out, &work.d_out};
  return {&a.q, &a.k, &a.v};
}

std::vector<Tensor*> outputs_of(AttentionBackward& work) {
  if (work.d_out) return {&work.d_q, &work.d_k, &work.d_v};
  return {&work.forward.out};
}

/// One call's journey, all of it on the exchange stream. Groups take turns in two sets of buffers.
class Exchange {
 public:
  Exchange(const Pass& pass, const AttentionBackward& own)
      : pass_(pass),
        kernels_(pass.kernels.on(pass.exchange)),
        own_(own),
        ranks_(pass.context_group.size()),
        groups_(head_groups(own.forward.heads(), own.forward.kv_heads(), pass.batch.share.context)),
        rows_(own.forward.q.rows * ranks_),
        staging_(take(own.forward.q)) {
    for (size_t i = 0; i < std::min<size_t>(groups_.size(), 2); ++i) {
      AttentionBackward& buffers = buffers_.emplace_back(own);
      for (const auto list : {inputs_of, outputs_of}) {
        for (Tensor* tensor : list(buffers)) *tensor = take(*tensor);
      }
    }
  }

  size_t groups() const { return groups_.size(); }

  /// The group's work, on all rows.
  AttentionBackward work_of(size_t group) {
    AttentionBackward work = buffers_[group % 2];
    for (const auto list : {inputs_of, outputs_of}) {
      for (size_t i = 0; Tensor* tensor : list(work))
        *tensor = tensor->reshaped(rows_, width(*list(own_)[i++], groups_[group]));
    }
    work.forward.log_sums = own_.forward.log_sums.reshaped(each(), rows_).row_range(groups_[group].heads);
    return work;
  }

  Event fetch_inputs(size_t group) {
    pass_.exchange.follow(pass_.kernels.stream());
    AttentionBackward work = work_of(group);
    for (size_t i = 0; const Tensor* whole : inputs_of(work)) {
      const Tensor staged = staging_.reshaped(rows_, whole->cols);
      pair_up(*inputs_of(own_)[i++], staged, groups_[group],
              [&](const Tensor& own, const Tensor& part) { kernels_.copy(part, own); });
      pass_.context_group.all_to_all(pass_.exchange, *whole, staged);
    }
    return pass_.exchange.record();
  }

  void return_outputs(size_t group) {
    pass_.exchange.follow(pass_.kernels.stream());
    AttentionBackward work = work_of(group);
    for (size_t i = 0; const Tensor* whole : outputs_of(work)) {
      const Tensor all_heads = *outputs_of(own_)[i++];
      const Tensor staged = staging_.reshaped(rows_, whole->cols);
      pass_.context_group.all_to_all(pass_.exchange, staged, *whole);
      const bool sums = has_copies(all_heads, groups_[group]);
      if (sums && group == 0) kernels_.zero(all_heads);
      pair_up(all_heads, staged, groups_[group], [&](const Tensor& own, const Tensor& part) {
        sums ? kernels_.add(own, part) : kernels_.copy(own, part);
      });
    }
  }

 private:
  int64_t each() const { return own_.forward.heads() / ranks_; }
  /// The query heads for each head of `own`.
  int64_t ratio(const Tensor& own) const { return own_.forward.q.cols / own.cols; }
  int64_t count(const Tensor& own, const HeadGroup& group) const {
    return ratio(own) == 1 ? group.heads.size() : group.kv_heads;
  }
  int64_t width(const Tensor& own, const HeadGroup& group) const { return count(own, group) * own_.forward.head_size; }
  bool has_copies(const Tensor& own, const HeadGroup& group) const {
    return count(own, group) * ratio(own) != group.heads.size();
  }
  Tensor take(const Tensor& own) const { return pass_.scratch.take(own.type, rows_, width(own, groups_.front())); }

  /// Visits each run of heads that a member gets of `own`, with its place in that member's rows of `staged`.
  void pair_up(const Tensor& own, const Tensor& staged, const HeadGroup& group,
               const std::function<void(const Tensor&, const Tensor&)>& visit) const {
    const int64_t size = own_.forward.head_size;
    const int64_t heads = count(own, group);
    const int64_t run = has_copies(own, group) ? 1 : heads;
    const Range columns{0, run * size};
    for (int member = 0; member < ranks_; ++member) {
      const Tensor part = staged.row_range(even_part(rows_, ranks_, member));
      for (int64_t head = 0; head < heads; head += run) {
        const int64_t query = member * each() + group.heads.begin + head * (group.heads.size() / heads);
        visit(own.col_range(columns.shifted(query / ratio(own) * size)), part.col_range(columns.shifted(head * size)));
      }
    }
  }

  const Pass& pass_;
  Kernels kernels_;
  AttentionBackward own_;
  int ranks_;
  std::vector<HeadGroup> groups_;
  int64_t rows_;
  Tensor staging_;
  std::vector<AttentionBackward> buffers_;
};

}  // namespace

std::vector<int> context_degrees(const Architecture& model, int tensor_degree) {
  std::vector degrees{1};
  const int64_t heads = model.heads / tensor_degree;
  for (int degree = 2; degree <= heads; ++degree) {
    if (heads % degree == 0) degrees.push_back(degree);
  }
  return degrees;
}

std::vector<HeadGroup> head_groups(int64_t heads, int64_t kv_heads, const ContextShare& share) {
  const int64_t each = heads / share.ranks;
  // On every rank, each aligned run of so many query heads reads one key head.
  const int64_t run = std::gcd(each, heads / kv_heads);
  // A single run is cut only once, since each part needs the keys and values sent again.
  const bool cuts_run = run == each;
  const int64_t count = std::min<int64_t>(share.head_groups, cuts_run ? std::min<int64_t>(each, 2) : each / run);
  std::vector<HeadGroup> groups;
  for (int64_t i = 0; i < count; ++i) {
    const Range part = even_part(cuts_run ? each : each / run, count, i);
    groups.push_back(cuts_run ? HeadGroup{part, 1} : HeadGroup{{part.begin * run, part.end * run}, part.size()});
  }
  return groups;
}

void sum_over_context(const Pass& pass, const Tensor& terms) {
  if (pass.batch.share.context.ranks == 1) return;
  pass.exchange.follow(pass.kernels.stream());
  pass.context_group.all_reduce(pass.exchange, terms);
  pass.kernels.stream().follow(pass.exchange);
}

void over_whole_sequences(const Pass& pass, const AttentionBackward& work,
                          const std::function<void(const AttentionBackward&)>& attend) {
  if (pass.batch.share.context.ranks == 1) return attend(work);
  const int64_t start = pass.scratch.mark();
  Exchange exchange(pass, work);
  Event arrival = exchange.fetch_inputs(0);
  for (size_t group = 0; group < exchange.groups(); ++group) {
    // A group arrives after the one that had its buffers has left, since one stream moves both.
    pass.await(arrival);
    if (group + 1 < exchange.groups()) arrival = exchange.fetch_inputs(group + 1);
    attend(exchange.work_of(group));
    exchange.return_outputs(group);
  }
  pass.kernels.stream().follow(pass.exchange);
  pass.scratch.rewind(start);
}

}  // namespace trainer
