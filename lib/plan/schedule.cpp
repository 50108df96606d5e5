// Each stage has an order of jobs. Simulating all stages gives every transfer a time, and both of its ends place it by
// that time. So the ranks agree on one order of transfers, in which nothing waits for anything later: even sends that
// block until they are received cannot deadlock.

#include "plan/schedule.h"

#include <algorithm>
#include <map>

#include "base/error.h"

namespace trainer {
namespace {

/// A wave's pass over all of a stage's layers.
struct Job {
  enum Kind { forward, backward, weights, backward_with_weights };
  Kind kind;
  int wave;
  int start = 0;

  int end() const { return start + (kind == backward_with_weights ? 2 : 1); }
};

struct Transfer {
  int time;
  int from;
  int to;
  int wave;

  auto operator<=>(const Transfer&) const = default;
};

struct Timetable {
  std::vector<std::vector<Job>> jobs;
  std::vector<Transfer> transfers;
};

/// 1F1B runs just enough forward passes ahead to fill the later stages. ZB-H1 also puts off stage s's weight gradients by
/// s waves, so that they fill the time in which it would wait at the end.
std::vector<Job> order_jobs(const Outline& outline, const Rhythm& rhythm, int stage) {
  const int waves = static_cast<int>(ceil_div(rhythm.micro_batches, rhythm.wave));
  const bool trains = rhythm.goal == Rhythm::Goal::train && outline.first_trained < outline.stages[stage].end;
  const int lead = static_cast<int>(outline.stages.size()) - 1 - stage;
  const bool defers = rhythm.schedule == PipelineSchedule::zero_bubble && stage > 0;
  std::vector<Job> jobs;
  const auto add = [&](Job::Kind kind, int wave) {
    if (wave >= 0 && wave < waves) jobs.push_back({kind, wave});
  };
  for (int beat = 0; beat < waves + lead + stage; ++beat) {
    add(Job::forward, beat);
    if (trains) add(defers ? Job::backward : Job::backward_with_weights, beat - lead);
    if (trains && defers) add(Job::weights, beat - lead - stage);
  }
  return jobs;
}

Timetable simulate(const Outline& outline, const Rhythm& rhythm) {
  const int stages = static_cast<int>(outline.stages.size());
  Timetable table;
  for (int stage = 0; stage < stages; ++stage) table.jobs.push_back(order_jobs(outline, rhythm, stage));

  std::map<std::tuple<int, int, int>, int> arrivals;  // (from, to, wave) to time
  std::vector<size_t> placed(stages);
  const auto place_next = [&](int stage) {
    if (placed[stage] == table.jobs[stage].size()) return false;
    Job& job = table.jobs[stage][placed[stage]];
    const int direction = job.kind == Job::forward ? 1 : -1;
    job.start = placed[stage] > 0 ? table.jobs[stage][placed[stage] - 1].end() : 0;
    if (const int from = stage - direction; job.kind != Job::weights && from >= 0 && from < stages) {
      const auto arrival = arrivals.find({from, stage, job.wave});
      if (arrival == arrivals.end()) return false;
      job.start = std::max(job.start, arrival->second);
    }
    const bool sends = job.kind == Job::forward ? stage + 1 < stages
                                                : job.kind != Job::weights && outline.first_trained < outline.stages[stage].begin;
    if (sends) {
      arrivals[{stage, stage + direction, job.wave}] = job.end();
      table.transfers.push_back({job.end(), stage, stage + direction, job.wave});
    }
    ++placed[stage];
    return true;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (int stage = 0; stage < stages; ++stage) {
      while (place_next(stage)) moved = true;
    }
  }
  for (int stage = 0; stage < stages; ++stage) ensure(placed[stage] == table.jobs[stage].size(), "a schedule can finish");
  std::ranges::sort(table.transfers);
  return table;
}

class Emitter {
 public:
  Emitter(const Outline& outline, const Rhythm& rhythm, int stage) : outline_(outline), rhythm_(rhythm), stage_(stage) {}

  void add_job(const Job& job) {
    const Range layers = outline_.stages[stage_];
    if (job.kind == Job::forward) {
      const int64_t end = rhythm_.goal == Rhythm::Goal::train ? std::min<int64_t>(layers.end, outline_.head()) : layers.end;
      for (int64_t layer = layers.begin; layer < end; ++layer) add(job.wave, layer, {Action::forward});
    } else {
      for (int64_t layer = layers.end - 1; layer >= std::max<int64_t>(layers.begin, outline_.first_trained); --layer) {
        // The head has done nearly all of its weight gradients by now, and its scratch is large.
        const bool at_once = job.kind == Job::backward_with_weights || layer == outline_.head();
        if (job.kind == Job::weights) {
          if (!at_once) add(job.wave, layer, {Action::weight_gradient});
        } else if (at_once) {
          add(job.wave, layer, {Action::backward, Action::weight_gradient});
        } else {
          add(job.wave, layer, {Action::backward});
        }
      }
    }
    finish_sends();
  }

  void add_transfer(const Transfer& transfer) {
    const int64_t layer = outline_.stages[std::max(transfer.from, transfer.to)].begin;
    const bool onward = transfer.to > transfer.from;
    if (transfer.to == stage_) add(transfer.wave, layer, {onward ? Action::receive_value : Action::receive_gradient});
    if (transfer.from == stage_) unfinished_ += add(transfer.wave, layer, {onward ? Action::send_value : Action::send_gradient});
  }

  Program finish() {
    finish_sends();
    return std::move(program_);
  }

 private:
  int add(int wave, int64_t layer, std::initializer_list<Action> actions) {
    const int first = wave * rhythm_.wave;
    const int count = std::min(rhythm_.wave, rhythm_.micro_batches - first);
    for (int i = 0; i < count; ++i) {
      for (const Action action : actions) program_.push_back({action, static_cast<int>(layer), first + i});
    }
    return count;
  }

  void finish_sends() {
    for (; unfinished_ > 0; --unfinished_) program_.push_back({Action::finish_send});
  }

  const Outline& outline_;
  const Rhythm& rhythm_;
  int stage_;
  Program program_;
  int unfinished_ = 0;
};

}  // namespace

Program schedule_passes(const Outline& outline, const Rhythm& rhythm, int stage) {
  const Timetable table = simulate(outline, rhythm);
  Emitter emitter(outline, rhythm, stage);
  auto transfer = table.transfers.begin();
  for (const Job& job : table.jobs[stage]) {
    for (; transfer != table.transfers.end() && transfer->time <= job.start; ++transfer) emitter.add_transfer(*transfer);
    emitter.add_job(job);
  }
  for (; transfer != table.transfers.end(); ++transfer) emitter.add_transfer(*transfer);
  return emitter.finish();
}

double idle_share(const Outline& outline, const Rhythm& rhythm) {
  double busy = 0;
  int end = 0;
  for (const auto& jobs : simulate(outline, rhythm).jobs) {
    for (const Job& job : jobs) busy += job.end() - job.start;
    end = std::max(end, jobs.back().end());
  }
  return 1 - busy / (end * static_cast<double>(outline.stages.size()));
}

}  // namespace trainer
