#include "server/output/metrics_log.h"

#include <nlohmann/json.hpp>

#include "common/base/memory_disk.h"
#include "common/base/testing.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

nlohmann::ordered_json Line(const char* event, int updates) {
  return {{"event", event}, {"updates", updates}};
}

TEST(MetricsLogTest, AJobThatGoesOnDropsTheEndOfAnyUpdate) {
  for (const int version : {2, 3}) {
    MemoryDisk disk;
    const std::string start = DumpJson(Line("start", 0), -1);
    disk.files[std::string(kMetricsFile)] = start + DumpJson(Line("end", 2), -1);
    MetricsLog(disk, version, {}, {}).Append(Line("resume", version));
    EXPECT_EQ(ValueOf(disk.Read(kMetricsFile)).view, start + DumpJson(Line("resume", version), -1));
  }
}

}  // namespace
}  // namespace accrual
