// The part of an export that does for a table's columns what Accrual's reader does. It has up to
// three inputs: "input" for the numbers, "categories" for text, and "keys" for an embedding.
#pragma once

#include <string>
#include <vector>

#include "common/tensor/rows.h"
#include "model/onnx/node_writer.h"
#include "proto/graph.pb.h"
#include "proto/preprocessing.pb.h"

namespace accrual::onnx {

// Of the operator that looks a category or a key up.
inline constexpr std::string_view kLookupDomain = "ai.onnx.ml";

// Declares "input" and "categories", and returns the model's unscaled input, of `shape` and `type`.
std::string WriteInputs(const v1::Preprocessing& preprocessing, const Shape& shape,
                        Tensor::Type type, NodeWriter& writer);

// Declares "keys", and returns each column's row. A key that `rows` lacks gives zeros.
NodeWriter::Names WriteLookups(const v1::Graph& graph, const RowSet& rows, NodeWriter& writer);

// At most what WriteLookups adds to the file.
size_t LookupBytes(const v1::Graph& graph, const RowSet& rows);

// Takes the filling of gaps out of an export, whose gaps the reader of a job's own data fills.
void RemoveGapFilling(Graph& graph);

}  // namespace accrual::onnx
