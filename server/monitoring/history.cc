#include "server/monitoring/history.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/monitoring/line.h"

namespace accrual {
namespace {

using Json = nlohmann::ordered_json;

Json OrNull(const std::optional<double>& number) { return number ? Json(*number) : Json(); }
Json Ratio(double sum, double count) { return count > 0 ? Json(sum / count) : Json(); }

std::string WithReason(const std::string& text, const std::string& reason) {
  return absl::StrCat(text, reason.empty() ? "" : ": ", reason);
}

}  // namespace

void History::Add(const Line& line) {
  const std::string event = line.Text("event");
  if (event.empty()) return;
  place_ = {line.Number("examples"), line.Number("training_seconds"), line.Number("updates")};
  if (event == "progress") return AddProgress(line);
  if (event == "epoch" || event == "validation") return AddEpoch(line);
  const double time = line.Number("time");
  const std::string error = line.Text("error");
  if (event == "checkpoint") {
    AddEvent(time, event,
             absl::StrCat("checkpoint of update ", static_cast<int64_t>(line.Number("version"))));
  } else if (event == "start" || event == "resume") {
    examples_per_epoch_ = std::max(1.0, line.Number("examples_per_epoch"));
    for (auto& [name, worker] : workers_) worker.present = 0;
    AddEvent(time, event, event == "start" ? "started" : WithReason("resumed", line.Text("cause")));
  } else if (event == "joined") {
    Worker& worker = Update(line, time);
    ++worker.joins;
    ++worker.present;
    AddEvent(time, event, line.Text("worker") + " joined");
    ForgetWorkers();
  } else if (event == "left") {
    Worker& worker = Update(line, time);
    worker.present = std::max(0, worker.present - 1);
    AddEvent(time, event, WithReason(line.Text("worker") + " left", error));
  } else if (event == "end") {
    for (const nlohmann::json& worker : line.List("present")) Update(Line(worker), time);
    status_ = line.Text("status");
    error_ = status_ == "failed" ? error : "";
    AddEvent(time, status_ == "failed" ? status_ : event, WithReason(status_, error_));
  }
}

void History::AddProgress(const Line& line) {
  latest_.train_loss = line.Find("train_loss");
  latest_.learning_rate = line.Find("lr");
  latest_.train_metrics = line.Numbers("train_metrics");
  const Place before = intervals_.empty() ? Place() : intervals_.back().end;
  if (intervals_.empty() || intervals_.back().lines == lines_per_interval_) {
    if (intervals_.size() == kMaxPoints) HalveIntervals();
    intervals_.emplace_back();
  }
  // Examples whose labels were all ignored have no loss.
  const double scored = latest_.train_loss ? place_.examples - before.examples : 0;
  intervals_.back().Extend({place_, line.Number("train_loss") * scored, scored,
                            line.Number("staleness") * (place_.updates - before.updates), 1});
}

void History::Interval::Extend(const Interval& next) {
  end = next.end;
  loss_sum += next.loss_sum;
  scored += next.scored;
  staleness_sum += next.staleness_sum;
  lines += next.lines;
}

void History::HalveIntervals() {
  static_assert(kMaxPoints % 2 == 0);
  for (size_t i = 0; i < kMaxPoints / 2; ++i) {
    intervals_[i] = intervals_[2 * i];
    intervals_[i].Extend(intervals_[2 * i + 1]);
  }
  intervals_.resize(kMaxPoints / 2);
  lines_per_interval_ *= 2;
}

void History::AddEpoch(const Line& line) {
  latest_.validation_loss = line.Find("validation_loss");
  latest_.validation_accuracy = line.Find("validation_accuracy");
  latest_.validation_metrics = line.Numbers("validation_metrics");
  const auto off_stride = [&](const Epoch& epoch) { return epoch.number % epoch_stride_ != 0; };
  if (!epochs_.empty() && off_stride(epochs_.back())) epochs_.pop_back();
  if (epochs_.size() == kMaxPoints) {
    epoch_stride_ *= 2;
    std::erase_if(epochs_, off_stride);
  }
  // Under ASP, some slots are already in the next epoch.
  Place end = place_;
  if (line.Text("event") == "epoch") end.examples = line.Number("epoch") * examples_per_epoch_;
  epochs_.push_back({++epochs_seen_, end, line.Find("train_loss"), latest_.validation_loss,
                     latest_.validation_accuracy});
}

void History::AddEvent(double time, std::string kind, std::string text) {
  std::deque<Event>& events = kind == "checkpoint" ? checkpoints_ : events_;
  events.push_back({events_seen_++, std::move(kind), std::move(text), time, place_});
  if (events.size() > kMaxEvents) events.pop_front();
}

History::Worker& History::Update(const Line& line, double time) {
  const std::string name = line.Text("name");
  Worker& worker = workers_[name.empty() ? line.Text("worker") : name];
  worker.lanes = line.Number("lanes");
  if (const double speed = line.Number("examples_per_second"); speed > 0) {
    worker.examples_per_second = speed;
  }
  worker.last_seen = time;
  worker.error = line.Text("error");
  return worker;
}

void History::ForgetWorkers() {
  const auto gone = [](const auto& entry) { return entry.second.present == 0; };
  if (std::cmp_less_equal(std::ranges::count_if(workers_, gone), kMaxGoneWorkers)) return;
  workers_.erase(std::ranges::min_element(workers_, {}, [](const auto& entry) {
    return std::pair(entry.second.present, entry.second.last_seen);
  }));
}

Json History::At(const Place& place, const Json& fields) const {
  Json json = {{"epoch", place.examples / examples_per_epoch_}, {"seconds", place.seconds}};
  json.update(fields);
  return json;
}

Json History::ToJson() const {
  Json points = Json::array();
  Place start;
  for (const Interval& interval : intervals_) {
    const double examples = interval.end.examples - start.examples;
    points.push_back(
        At(interval.end,
           {{"loss", Ratio(interval.loss_sum, interval.scored)},
            {"speed", Ratio(examples, interval.end.seconds - start.seconds)},
            {"staleness", Ratio(interval.staleness_sum, interval.end.updates - start.updates)}}));
    start = interval.end;
  }
  Json epochs = Json::array();
  for (const Epoch& epoch : epochs_) {
    epochs.push_back(At(epoch.end, {{"train_loss", OrNull(epoch.train_loss)},
                                    {"validation_loss", OrNull(epoch.validation_loss)},
                                    {"validation_accuracy", OrNull(epoch.validation_accuracy)}}));
  }
  std::vector<Event> kept;
  std::ranges::merge(events_, checkpoints_, std::back_inserter(kept), {}, &Event::number,
                     &Event::number);
  Json events = Json::array();
  for (const Event& event : kept) {
    events.push_back(
        At(event.place, {{"kind", event.kind}, {"text", event.text}, {"time", event.time}}));
  }
  Json workers = Json::array();
  for (const auto& [name, worker] : workers_) {
    workers.push_back({{"name", name},
                       {"joins", worker.joins},
                       {"present", worker.present > 0},
                       {"lanes", worker.lanes},
                       {"examples_per_second", worker.examples_per_second},
                       {"error", worker.error}});
  }
  return At(place_, {{"examples", place_.examples},
                     {"updates", place_.updates},
                     {"status", status_},
                     {"error", error_},
                     {"points", points},
                     {"epochs", epochs},
                     {"events", events},
                     {"events_dropped", events_seen_ - std::ssize(kept)},
                     {"workers", workers}});
}

}  // namespace accrual
