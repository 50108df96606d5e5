// Each stage has an order of tasks. Simulating all stages gives every transfer a time, and both of its ends place it by
// that time. So the ranks agree on one order of transfers, in which nothing waits for anything later: even sends that
// block until they are received cannot deadlock.

#include "schedule/schedule.h"

#include <algorithm>
#include <map>

#include "base/error.h"

namespace trainer {
namespace {

/// A wave's pass over all of a stage's layers.
struct Task {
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
  std::vector<std::vector<Task>> tasks;
  std::vector<Transfer> transfers;
};

/// 1F1B runs just enough forward passes ahead to fill the later stages. ZB-H1 also puts off stage s's weight gradients
/// by s waves, so that they fill the time in which it would wait at the end.
std::vector<Task> order_tasks(const StageMap& stage_map, const ScheduleOptions& schedule_options, int stage) {
  const int waves = static_cast<int>(ceil_div(schedule_options.micro_batches, schedule_options.wave));
  const bool trains =
      ScheduleOptions::trains(schedule_options.goal) && stage_map.first_trained < stage_map.stages[stage].end;
  const int lead = static_cast<int>(stage_map.stages.size()) - 1 - stage;
  const bool defers =
      schedule_options.schedule == PipelineSchedule::zero_bubble && stage > 0 && !schedule_options.clips_records;
  std::vector<Task> tasks;
  const auto add = [&](Task::Kind kind, int wave) {
    if (wave >= 0 && wave < waves) tasks.push_back({kind, wave});
  };
  for (int beat = 0; beat < waves + lead + stage; ++beat) {
    add(Task::forward, beat);
    if (trains)
      add(defers || schedule_options.clips_records ? Task::backward : Task::backward_with_weights, beat - lead);
    if (trains && defers) add(Task::weights, beat - lead - stage);
  }
  return tasks;
}

Timetable simulate(const StageMap& stage_map, const ScheduleOptions& schedule_options) {
  const int stages = static_cast<int>(stage_map.stages.size());
  Timetable table;
  for (int stage = 0; stage < stages; ++stage) table.tasks.push_back(order_tasks(stage_map, schedule_options, stage));

  std::map<std::tuple<int, int, int>, int> arrivals;  // (from, to, wave) to time
  std::vector<size_t> placed(stages);
  const auto place_next = [&](int stage) {
    if (placed[stage] == table.tasks[stage].size()) return false;
    Task& task = table.tasks[stage][placed[stage]];
    const int direction = task.kind == Task::forward ? 1 : -1;
    task.start = placed[stage] > 0 ? table.tasks[stage][placed[stage] - 1].end() : 0;
    if (const int from = stage - direction; task.kind != Task::weights && from >= 0 && from < stages) {
      const auto arrival = arrivals.find({from, stage, task.wave});
      if (arrival == arrivals.end()) return false;
      task.start = std::max(task.start, arrival->second);
    }
    const bool sends = task.kind == Task::forward
                           ? stage + 1 < stages
                           : task.kind != Task::weights && stage_map.first_trained < stage_map.stages[stage].begin;
    if (sends) {
      arrivals[{stage, stage + direction, task.wave}] = task.end();
      table.transfers.push_back({task.end(), stage, stage + direction, task.wave});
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
  for (int stage = 0; stage < stages; ++stage)
    ensure(placed[stage] == table.tasks[stage].size(), "a schedule can finish");
  std::ranges::sort(table.transfers);
  return table;
}

class Emitter {
 public:
  Emitter(const StageMap& stage_map, const ScheduleOptions& schedule_options, int stage)
      : stage_map_(stage_map), schedule_options_(schedule_options), stage_(stage) {}

  void add_task(const Task& task) {
    const Range layers = stage_map_.stages[stage_];
    if (task.kind == Task::forward) {
      const int64_t end = ScheduleOptions::trains(schedule_options_.goal)
                              ? std::min<int64_t>(layers.end, stage_map_.head())
                              : layers.end;
      for (int64_t layer = layers.begin; layer < end; ++layer) add(task.wave, layer, {Action::forward});
    } else {
      for (int64_t layer = layers.end - 1; layer >= std::max<int64_t>(layers.begin, stage_map_.first_trained);
           --layer) {
        // The head, or a layer of experts, has done nearly all of its weight gradients by now, and its scratch is
        // large.
        const bool at_once = task.kind == Task::backward_with_weights || stage_map_.never_defers(layer);
        if (schedule_options_.clips_records) {
          add(task.wave, layer, {Action::backward, Action::example_norms});
        } else if (task.kind == Task::weights) {
          if (!at_once) add(task.wave, layer, {Action::weight_gradient});
        } else if (at_once) {
          add(task.wave, layer, {Action::backward, Action::weight_gradient});
        } else {
          add(task.wave, layer, {Action::backward});
        }
      }
    }
    finish_sends();
  }

  void add_transfer(const Transfer& transfer) {
    const int64_t layer = stage_map_.stages[std::max(transfer.from, transfer.to)].begin;
    const bool onward = transfer.to > transfer.from;
    if (transfer.to == stage_) add(transfer.wave, layer, {onward ? Action::receive_value : Action::receive_gradient});
    if (transfer.from == stage_)
      unfinished_ += add(transfer.wave, layer, {onward ? Action::send_value : Action::send_gradient});
  }

  Program finish() {
    finish_sends();
    if (!schedule_options_.clips_records) return std::move(program_);
    program_.push_back({Action::clip_records});
    const Range layers = stage_map_.stages[stage_];
    for (int64_t layer = layers.end - 1; layer >= std::max<int64_t>(layers.begin, stage_map_.first_trained); --layer) {
      for (int wave = 0; wave * schedule_options_.wave < schedule_options_.micro_batches; ++wave)
        add(wave, layer, {Action::weight_gradient});
    }
    return std::move(program_);
  }

 private:
  int add(int wave, int64_t layer, std::initializer_list<Action> actions) {
    const int first = wave * schedule_options_.wave;
    const int count = std::min(schedule_options_.wave, schedule_options_.micro_batches - first);
    for (int i = 0; i < count; ++i) {
      for (const Action action : actions) program_.push_back({action, static_cast<int>(layer), first + i});
    }
    return count;
  }

  void finish_sends() {
    for (; unfinished_ > 0; --unfinished_) program_.push_back({Action::finish_send});
  }

  const StageMap& stage_map_;
  const ScheduleOptions& schedule_options_;
  int stage_;
  Program program_;
  int unfinished_ = 0;
};

}  // namespace

Program schedule_passes(const StageMap& stage_map, const ScheduleOptions& schedule_options, int stage) {
  const Timetable table = simulate(stage_map, schedule_options);
  Emitter emitter(stage_map, schedule_options, stage);
  auto transfer = table.transfers.begin();
  for (const Task& task : table.tasks[stage]) {
    for (; transfer != table.transfers.end() && transfer->time <= task.start; ++transfer)
      emitter.add_transfer(*transfer);
    emitter.add_task(task);
  }
  for (; transfer != table.transfers.end(); ++transfer) emitter.add_transfer(*transfer);
  return emitter.finish();
}

double idle_share(const StageMap& stage_map, const ScheduleOptions& schedule_options) {
  double busy = 0;
  int end = 0;
  for (const auto& tasks : simulate(stage_map, schedule_options).tasks) {
    for (const Task& task : tasks) busy += task.end() - task.start;
    end = std::max(end, tasks.back().end());
  }
  const auto stages = static_cast<double>(stage_map.stages.size());
  const double clipped_weights =
      schedule_options.clips_records
          ? static_cast<double>(ceil_div(schedule_options.micro_batches, schedule_options.wave))
          : 0;
  return 1 - (busy / stages + clipped_weights) / (end + clipped_weights);
}

}  // namespace trainer
