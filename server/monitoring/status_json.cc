#include "server/monitoring/status_json.h"

#include <nlohmann/json.hpp>

namespace accrual {

using Json = nlohmann::ordered_json;

Json ToJson(const v1::JobStatus& status) {
  Json workers = Json::array();
  for (const v1::JobStatus::Worker& worker : status.workers()) {
    workers.push_back({{"id", worker.id()},
                       {"name", worker.name()},
                       {"lanes", worker.lanes()},
                       {"examples_per_second", worker.examples_per_second()},
                       {"slots", worker.slots()},
                       {"seconds_since_contact", worker.seconds_since_contact()},
                       {"seconds_stalled", worker.seconds_stalled()}});
  }
  Json tables = Json::array();
  for (const v1::JobStatus::Table& table : status.tables()) {
    tables.push_back({{"name", table.name()},
                      {"rows", table.rows()},
                      {"counters", table.counters()},
                      {"bytes", table.bytes()},
                      {"hits", table.hits()},
                      {"misses", table.misses()}});
  }
  Json standbys = Json::array();
  for (const v1::JobStatus::Standby& standby : status.standbys()) {
    standbys.push_back({{"shard", standby.shard()},
                        {"address", standby.address().empty() ? Json() : Json(standby.address())},
                        {"ready", standby.ready()}});
  }
  const Json checkpoint = {{"updates", status.checkpoint().updates()},
                           {"seconds_ago", status.checkpoint().seconds_ago()}};
  return {{"name", status.name()},
          {"state", status.state()},
          {"monitor", status.monitor().empty() ? Json() : Json(status.monitor())},
          {"shard", status.shard()},
          {"shards", status.shards()},
          {"incarnation", status.incarnation()},
          {"updates", status.updates()},
          {"epoch", status.epoch()},
          {"epochs", status.epochs()},
          {"round", status.round()},
          {"rounds", status.rounds()},
          {"examples", status.examples()},
          {"examples_per_second", status.examples_per_second()},
          {"staleness_mean", status.staleness_mean()},
          {"staleness_max", status.staleness_max()},
          {"checkpoint", status.has_checkpoint() ? checkpoint : Json()},
          {"checkpoint_error",
           status.checkpoint_error().empty() ? Json() : Json(status.checkpoint_error())},
          {"workers", workers},
          {"tables", tables},
          {"standbys", standbys},
          {"primary", status.primary().empty() ? Json() : Json(status.primary())},
          {"audited_rounds", status.audited_rounds()}};
}

}  // namespace accrual
