#include "data/table/arrow_plugin.h"

#include <absl/strings/ascii.h>
#include <arrow/array/array_binary.h>
#include <arrow/array/array_primitive.h>
#include <arrow/compute/cast.h>
#include <arrow/compute/exec.h>
#include <arrow/extension_type.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/feather.h>
#include <arrow/ipc/reader.h>
#include <arrow/table.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace accrual {
namespace {

using DataType = std::shared_ptr<arrow::DataType>;

// Parquet's reader reports some damage by exceptions.
template <typename Step>
absl::Status Guarded(Step step) {
  try {
    const arrow::Status status = step();
    return status.ok() ? absl::OkStatus() : absl::InvalidArgumentError(status.message());
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(error.what());
  }
}

// The type of the values behind any encoding.
DataType ValueType(const DataType& type) {
  if (type->id() == arrow::Type::DICTIONARY)
    return ValueType(static_cast<const arrow::DictionaryType&>(*type).value_type());
  if (type->id() == arrow::Type::EXTENSION)
    return ValueType(static_cast<const arrow::ExtensionType&>(*type).storage_type());
  return type;
}

bool IsText(arrow::Type::type id) {
  return arrow::is_base_binary_like(id) || arrow::is_binary_view_like(id) ||
         id == arrow::Type::FIXED_SIZE_BINARY;
}

// The nearest type that a cell can hold. Dates, decimals and booleans read as a CSV file has them.
DataType CellType(const DataType& type) {
  const arrow::Type::type id = type->id();
  if (id == arrow::Type::UINT64 || id == arrow::Type::DOUBLE) return type;
  if (arrow::is_integer(id)) return arrow::int64();
  if (arrow::is_floating(id)) return arrow::float32();
  return IsText(id) ? arrow::large_binary() : arrow::large_utf8();
}

template <typename Array, typename MakeCell>
void Convert(const arrow::Array& array, std::vector<Cell>& cells, MakeCell make) {
  const auto& typed = static_cast<const Array&>(array);
  const bool has_nulls = typed.null_count() > 0;
  cells.resize(typed.length());
  for (int64_t i = 0; i < typed.length(); ++i) {
    cells[i] = has_nulls && typed.IsNull(i) ? Cell() : make(typed.GetView(i));
  }
}

void ToCells(const arrow::Array& array, std::vector<Cell>& cells) {
  using enum Cell::Type;
  const auto real = [](Cell::Type type) {
    return [type](double value) { return std::isnan(value) ? Cell() : Cell{type, 0, value}; };
  };
  switch (array.type_id()) {
    case arrow::Type::INT64:
      return Convert<arrow::Int64Array>(array, cells,
                                        [](int64_t value) { return Cell{kInteger, value}; });
    case arrow::Type::UINT64:
      return Convert<arrow::UInt64Array>(array, cells, [](uint64_t value) {
        return Cell{kUnsigned, static_cast<int64_t>(value)};
      });
    case arrow::Type::FLOAT:
      return Convert<arrow::FloatArray>(array, cells, real(kFloat32));
    case arrow::Type::DOUBLE:
      return Convert<arrow::DoubleArray>(array, cells, real(kFloat64));
    default:
      return Convert<arrow::LargeBinaryArray>(array, cells, [](std::string_view text) {
        return Cell{kText, 0, 0, absl::StripAsciiWhitespace(text)};
      });
  }
}

class Table : public ArrowTable {
 public:
  // A damaged length must fail, and not take the host's memory. No real file unpacks to this much.
  explicit Table(std::string_view content)
      : pool_(arrow::system_memory_pool(), (int64_t{1} << 30) + 1000 * std::ssize(content)),
        input_(
            std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(content))) {}

  arrow::Status Open(ArrowFormat format) {
    arrow::ipc::IpcReadOptions options;
    options.memory_pool = &pool_;
    options.use_threads = false;
    if (format == ArrowFormat::kParquet) return OpenParquet();
    if (format == ArrowFormat::kStream) {
      ARROW_ASSIGN_OR_RAISE(batches_, arrow::ipc::RecordBatchStreamReader::Open(input_, options));
    } else if (format == ArrowFormat::kFile) {
      ARROW_ASSIGN_OR_RAISE(file_, arrow::ipc::RecordBatchFileReader::Open(input_, options));
    } else {
      ARROW_ASSIGN_OR_RAISE(const auto feather, arrow::ipc::feather::Reader::Open(input_, options));
      std::shared_ptr<arrow::Table> whole;
      ARROW_RETURN_NOT_OK(feather->Read(&whole));
      ARROW_RETURN_NOT_OK(whole->Validate());
      batches_ = std::make_shared<arrow::TableBatchReader>(whole);
    }
    schema_ = file_ ? file_->schema() : batches_->schema();
    return arrow::Status::OK();
  }

  std::vector<Field> fields() const override {
    std::vector<Field> fields;
    for (const auto& field : schema_->fields()) {
      const DataType type = ValueType(field->type());
      fields.push_back({field->name(), std::string(type->name()), IsText(type->id()),
                        arrow::is_nested(type->id())});
    }
    return fields;
  }

  absl::Status Start(std::span<const size_t> columns, int64_t most_rows) override {
    most_rows_ = most_rows;
    places_.resize(schema_->num_fields());
    std::iota(places_.begin(), places_.end(), 0);
    if (!parquet_) return absl::OkStatus();
    // Only these columns are decoded. Parquet counts the leaves of nested ones.
    std::vector<int> leaves;
    for (const size_t column : columns) {
      places_[column] = static_cast<int>(leaves.size());
      leaves.push_back(parquet_->manifest().schema_fields[column].column_index);
    }
    std::vector<int> groups(parquet_->num_row_groups());
    std::iota(groups.begin(), groups.end(), 0);
    parquet_->set_batch_size(most_rows);
    return Guarded([&] { return parquet_->GetRecordBatchReader(groups, leaves).Value(&batches_); });
  }

  absl::StatusOr<int64_t> Next() override {
    first_ += std::exchange(rows_, 0);
    while (!batch_ || first_ == batch_->num_rows()) {
      first_ = 0;
      if (absl::Status status = Guarded([&] { return NextBatch(); }); !status.ok()) return status;
      if (!batch_) return 0;
    }
    return rows_ = std::min(most_rows_, batch_->num_rows() - first_);
  }

  absl::Status Read(size_t column, std::vector<Cell>& cells) override {
    return Guarded([&] {
      array_ = batch_->column(places_[column])->Slice(first_, rows_);
      const DataType values = ValueType(array_->type());
      arrow::compute::ExecContext context(&pool_);
      context.set_use_threads(false);
      for (const DataType& type : {values, CellType(values)}) {
        if (array_->type()->Equals(type)) continue;
        ARROW_ASSIGN_OR_RAISE(
            array_,
            arrow::compute::Cast(*array_, type, arrow::compute::CastOptions::Safe(), &context));
      }
      ToCells(*array_, cells);
      return arrow::Status::OK();
    });
  }

 private:
  arrow::Status OpenParquet() {
    parquet::ReaderProperties properties(&pool_);
    properties.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties reading(/*use_threads=*/false);
    reading.set_pre_buffer(false);  // The file is mapped already.
    parquet::arrow::FileReaderBuilder builder;
    ARROW_RETURN_NOT_OK(builder.Open(input_, properties));
    ARROW_ASSIGN_OR_RAISE(parquet_, builder.memory_pool(&pool_)->properties(reading)->Build());
    return parquet_->GetSchema(&schema_);
  }

  arrow::Status NextBatch() {
    batch_.reset();
    if (!file_) {
      ARROW_RETURN_NOT_OK(batches_->ReadNext(&batch_));
    } else if (next_batch_ < file_->num_record_batches()) {
      ARROW_ASSIGN_OR_RAISE(batch_, file_->ReadRecordBatch(next_batch_++));
    }
    if (batch_) {
      total_ += std::clamp<int64_t>(batch_->num_rows(), 0, UINT32_MAX);
      if (total_ >= UINT32_MAX) return arrow::Status::Invalid("it has over 4 billion rows");
      // Offsets and indices come from the file unchecked.
      return batch_->ValidateFull();
    }
    if (!parquet_ || total_ == parquet_->parquet_reader()->metadata()->num_rows())
      return arrow::Status::OK();
    return arrow::Status::Invalid("it has not as many rows as its footer says");
  }

  arrow::CappedMemoryPool pool_;
  const std::shared_ptr<arrow::io::BufferReader> input_;
  std::shared_ptr<arrow::Schema> schema_;
  std::unique_ptr<parquet::arrow::FileReader> parquet_;
  // One of these two gives the batches.
  std::shared_ptr<arrow::RecordBatchReader> batches_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> file_;
  int next_batch_ = 0;
  std::vector<int> places_;  // Of each column in a batch.
  int64_t most_rows_ = 0;
  int64_t total_ = 0;

  // The rows at hand, and the column that was read last.
  std::shared_ptr<arrow::RecordBatch> batch_;
  int64_t first_ = 0;
  int64_t rows_ = 0;
  std::shared_ptr<arrow::Array> array_;
};

}  // namespace
}  // namespace accrual

[[gnu::visibility("default")]] void AccrualOpenTable(
    std::string_view content, accrual::ArrowFormat format,
    absl::StatusOr<std::unique_ptr<accrual::ArrowTable>>& table) {
  auto opened = std::make_unique<accrual::Table>(content);
  if (const absl::Status status = accrual::Guarded([&] { return opened->Open(format); });
      status.ok()) {
    table = std::move(opened);
  } else {
    table = status;
  }
}
