#include "model/onnx/export.h"

#include "common/base/testing.h"

namespace accrual {
namespace {

TEST(ExportTest, RefusesRowsThatNoOnnxFileHolds) {
  v1::Graph graph;
  graph.add_tables()->set_dim(65536);
  ExportOptions options{.name = "wide"};
  options.tables[0].ids.resize(8000);
  EXPECT_THAT(ExportOnnx(graph, {}, options), IsBadInput("an ONNX file holds 2 GB"));
}

}  // namespace
}  // namespace accrual
