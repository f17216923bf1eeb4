#include "data/source.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <string>

#include "common/base/encoding.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/job/columns.h"
#include "data/array/array_file.h"
#include "data/array/npy.h"
#include "data/array/npz.h"
#include "data/data_file.h"
#include "data/fingerprint.h"
#include "data/image/image_folder.h"
#include "data/labels.h"
#include "data/part_reader.h"
#include "data/row_window.h"
#include "data/spool.h"
#include "data/table/counting_column.h"
#include "data/table/table.h"
#include "data/table/table_file.h"

namespace accrual {
namespace {

using Files = std::vector<DataFile>;
using Parts = std::vector<Part>;

// For data of any other kind.
absl::Status CheckNeedsNoTable(const DataFile& file, const Reading& reading) {
  const auto error = [&](std::string_view reason) {
    return BadInput(file.name(), ": is no table (CSV, Parquet or Arrow), ", reason,
                    file.is_folder()
                        ? ". For the tables in a folder, use a pattern such as FOLDER/*.parquet"
                        : "");
  };
  if (HasEmbedding(reading.job)) {
    return error("and an embedding layer reads a table's categorical columns; save it as one");
  }
  if (!reading.knows_model()) return error("so the job needs model.input; add it");
  if (!reading.learns() || reading.data().categorical().empty()) return absl::OkStatus();
  return error("so it has no columns for data.categorical; remove that, or save it as one");
}

absl::Status CheckShape(const Array& features, const Reading& reading) {
  const Shape input = reading.input();
  const Shape row = features.row_shape();
  const Shape have = Squeeze(row);
  const Shape want = Squeeze(input);
  const bool same_count = ElementCount(have) == ElementCount(want);
  // Equal counts are not enough: images with their channels last would be misread.
  if (have == want || (same_count && (have.size() == 1 || want.size() == 1)))
    return absl::OkStatus();
  const bool images = HoldsImages(row, input);
  if (images && reading.data().has_resize()) return absl::OkStatus();
  std::string_view remedy = images ? "make them agree, or set data.resize" : "make them agree";
  if (same_count && !images) remedy = "put the channels first, as with x.transpose(0, 3, 1, 2)";
  return BadInput("its rows have shape ", FormatShape(row), ", but model.input is ",
                  FormatShape(input), "; ", remedy);
}

absl::StatusOr<Array> LoadArray(const DataFile& file, Reading& reading) {
  ASSIGN_OR_RETURN(const Bytes bytes, file.Open(reading.budget));
  return Annotate(ParseArray(bytes, file.member, reading.budget), file.name());
}

// Nothing unless it lies in a bucket, the cache has no room for it, and its rows can be fetched.
absl::StatusOr<std::optional<RemoteArray>> LeaveInBucket(const DataFile& file) {
  if (!IsObjectUrl(file.path.native())) return std::nullopt;
  ASSIGN_OR_RETURN(const std::optional<Bytes> cached, file.files.remote().MapIfCached(file.path));
  if (cached) return std::nullopt;
  return RemoteArray::Open(file.files, file.path);
}

absl::StatusOr<Part> ReadFeatures(const DataFile& features, Reading& reading) {
  ASSIGN_OR_RETURN(const std::optional<RemoteArray> remote, LeaveInBucket(features));
  ASSIGN_OR_RETURN(const Array array, remote ? remote->layout : LoadArray(features, reading));
  RETURN_IF_ERROR(Annotate(CheckShape(array, reading), features.name()));
  if (remote) return Part{*remote};
  RETURN_IF_ERROR(Annotate(CheckFinite(array), features.name()));
  return Part{array};
}

absl::StatusOr<Part> ReadArrays(const DataFile& features, const DataFile& labels,
                                Reading& reading) {
  ASSIGN_OR_RETURN(Part part, ReadFeatures(features, reading));
  if (!reading.labelled()) return part;
  ASSIGN_OR_RETURN(const Array targets, LoadArray(labels, reading));
  if (targets.rows() != part.rows()) {
    return BadInput(features.name(), " has ", FormatCount(part.rows()), " rows, but ",
                    labels.name(), " has ", FormatCount(targets.rows()),
                    "; name the two files of one split");
  }
  ASSIGN_OR_RETURN(part.labels, Annotate(CheckLabels(targets, reading), labels.name()));
  return part;
}

// Refuses a column that numbers the rows, such as the id of a table that was saved as an array.
// Without a name it cannot be identified for certain, so it is not dropped automatically.
absl::Status CheckNoCountingColumn(const Parts& parts, const Reading& reading) {
  const Shape input = reading.input();
  if (!reading.learns() || reading.old_rules() || reading.job.loss() == v1::Job::MSE ||
      input.size() > 1 || input[0] == 1) {
    return absl::OkStatus();
  }
  std::vector<CountingColumn> columns(input[0], CountingColumn(""));
  std::vector<double> values(input[0]);
  for (const Part& part : parts) {
    RowWindow window;
    for (int64_t row = 0; row < part.rows(); ++row) {
      if (std::ranges::none_of(columns, &CountingColumn::possible)) return absl::OkStatus();
      ASSIGN_OR_RETURN(const ArrayRow found, window.Find(part, row, /*in_order=*/true));
      found.array->ReadWide(found.index * input[0], values);
      for (size_t i = 0; i < values.size(); ++i) columns[i].Note(values[i], row == 0);
    }
  }
  for (int64_t i = 0; i < input[0]; ++i) {
    const auto is_kept = [&](const std::string& key) {
      return key == absl::StrCat(i + 1) || key == absl::StrCat(i - input[0]);
    };
    if (!columns[i].Counts() || std::ranges::any_of(reading.data().keep(), is_kept)) continue;
    return BadInput("column ", i + 1, " (counting from 1) only numbers the rows, which can give ",
                    "their labels away; delete it, or set `data.keep: ", i + 1, "` to train on it");
  }
  return absl::OkStatus();
}

absl::StatusOr<Parts> ReadPairs(const Files& features, const Files& labels, Reading& reading) {
  if (features.size() != labels.size()) {
    return BadInput("`features` names ", features.size(), " file(s), and `labels` ", labels.size(),
                    "; give each file of features its file of labels, in the same order");
  }
  RETURN_IF_ERROR(CheckNeedsNoTable(features.front(), reading));
  Parts parts;
  for (size_t i = 0; i < features.size(); ++i) {
    ASSIGN_OR_RETURN(parts.emplace_back(), ReadArrays(features[i], labels[i], reading));
  }
  if (const auto remote = std::ranges::find_if(parts, &Part::is_remote);
      remote != parts.end() && reading.learns()) {
    WarnOfData(features[remote - parts.begin()].name(),
               ": does not fit in the cache, so each of its rows takes a request; ",
               "to train faster, raise ACCRUAL_OBJECT_CACHE_SIZE");
  }
  RETURN_IF_ERROR(ScanRemoteArrays(parts, reading.for_run));
  RETURN_IF_ERROR(Annotate(CheckNoCountingColumn(parts, reading), features.front().name()));
  return parts;
}

// A text file without its byte-order mark, and converted if it is in UTF-16 or UTF-32.
absl::StatusOr<Bytes> DecodeText(const Bytes& file, SpoolBudget& budget) {
  Bytes text = file;
  bool valid = true;
  if (const std::string encoding = WideEncoding(file.view); !encoding.empty()) {
    Spool converted(budget);
    valid =
        ConvertToUtf8(file.view, encoding, [&](std::string_view part) { converted.Append(part); });
    ASSIGN_OR_RETURN(text, std::move(converted).Finish());
  }
  if (!valid || absl::StrContains(text.view.substr(0, 4096), '\0')) {
    return BadInput("is damaged text, or in a binary format that is not known; save it as CSV in ",
                    "UTF-8, as Parquet or with numpy.savez, or set data.format");
  }
  while (text.view.starts_with("\xef\xbb\xbf")) text.view.remove_prefix(3);
  return text;
}

// `first` is the first file's content.
absl::StatusOr<Parts> ReadArrayFiles(const Files& files, Bytes first, Reading& reading) {
  Files features = files;
  Files labels = files;
  for (size_t i = 0; i < files.size(); ++i) {
    SpoolBudget budget;
    Bytes bytes = std::exchange(first, {});
    if (i > 0) {
      ASSIGN_OR_RETURN(bytes, files[i].Open(budget));
    }
    if (IsZip(bytes.view) && files[i].member.empty()) {
      ASSIGN_OR_RETURN(std::tie(features[i].member, labels[i].member),
                       Annotate(UsualMembers(bytes, reading.labelled()), files[i].name()));
    } else if (reading.labelled()) {
      return BadInput(files[i].name(),
                      ": is one array; name it in `features`, and another in `labels`");
    }
  }
  return ReadPairs(features, labels, reading);
}

// `first` is the first file's content.
absl::StatusOr<Parts> ReadInTurn(PartReader& reader, bool is_text, const Files& files, Bytes first,
                                 const Reading& reading) {
  for (const DataFile& file : files) {
    // Each file's content is freed before the next is read.
    SpoolBudget budget;
    Bytes content = std::exchange(first, {});
    if (&file != &files.front()) {
      ASSIGN_OR_RETURN(content, file.Open(budget));
      if (is_text) {
        ASSIGN_OR_RETURN(content, Annotate(DecodeText(content, budget), file.name()));
      }
    }
    RETURN_IF_ERROR(reader.Add(file.name(), content.view));
  }
  ASSIGN_OR_RETURN(Part part, Annotate(reader.Finish(), files.front().name()));
  if (const auto* array = std::get_if<Array>(&part.features)) {
    RETURN_IF_ERROR(Annotate(CheckShape(*array, reading), files.front().name()));
  }
  return Parts{std::move(part)};
}

absl::StatusOr<Bytes> OpenAsTable(const DataFile& file) {
  SpoolBudget budget;
  ASSIGN_OR_RETURN(Bytes content, file.Open(budget));
  if (ArrowFormatOf(content.view)) return content;
  return Annotate(DecodeText(content, budget), file.name());
}

// `first` is the first file's content. It is kept only if that is the only file, which may be a
// pipe.
absl::StatusOr<Parts> ReadTableFiles(const Files& files, Bytes first, Reading& reading) {
  std::vector<TableSource> sources;
  sources.reserve(files.size());
  for (const DataFile& file : files) {
    sources.push_back({file.name(), [&]() -> absl::StatusOr<Bytes> {
                         if (files.size() == 1) return first;
                         if (first.view.empty()) return OpenAsTable(file);
                         return std::exchange(first, {});
                       }});
  }
  ASSIGN_OR_RETURN(Part part, ReadTable(sources, reading));
  return Parts{std::move(part)};
}

// The first file decides the format. `data.format` is for the files that could be several things.
absl::StatusOr<Parts> ReadPaths(const Files& files, Reading& reading) {
  if (std::ranges::any_of(files, NamesImages)) {
    RETURN_IF_ERROR(CheckNeedsNoTable(files.front(), reading));
    ASSIGN_OR_RETURN(Part part, ListImages(files, reading));
    return Parts{std::move(part)};
  }
  const DataFile& first = files.front();
  const std::string extension = first.extension();
  v1::Data::Format format = reading.data().format();
  const bool cifar = format == v1::Data::CIFAR10 || format == v1::Data::CIFAR100;
  SpoolBudget budget;
  ASSIGN_OR_RETURN(Bytes content, first.Open(budget));
  if (!cifar && ArrowFormatOf(content.view))
    return ReadTableFiles(files, std::move(content), reading);
  // A CIFAR file has no header, and may start like an IDX file.
  if ((extension == ".bin" || cifar) && !IsNpy(content.view) && !IsZip(content.view)) {
    RETURN_IF_ERROR(CheckNeedsNoTable(first, reading));
    return ReadInTurn(*MakeCifarReader(reading), /*is_text=*/false, files, std::move(content),
                      reading);
  }
  if (HoldsArrays(content.view)) return ReadArrayFiles(files, std::move(content), reading);
  ASSIGN_OR_RETURN(content, Annotate(DecodeText(content, budget), first.name()));
  if (format == v1::Data::AUTO && extension != ".csv" && extension != ".tsv" &&
      (extension == ".svm" || extension == ".libsvm" || LooksLikeLibsvm(content.view))) {
    format = v1::Data::LIBSVM;
  }
  if (format != v1::Data::LIBSVM) return ReadTableFiles(files, std::move(content), reading);
  RETURN_IF_ERROR(CheckNeedsNoTable(first, reading));
  return ReadInTurn(*MakeLibsvmReader(reading), /*is_text=*/true, files, std::move(content),
                    reading);
}

}  // namespace

absl::StatusOr<Parts> ReadSource(const v1::Data::Source& source, const std::filesystem::path& root,
                                 Reading& reading) {
  const auto find = [&](const auto& patterns) {
    return FindFiles({patterns.begin(), patterns.end()}, root, reading.files);
  };
  if (!source.path().empty()) {
    ASSIGN_OR_RETURN(const Files named, find(source.path()));
    ASSIGN_OR_RETURN(const Files files, WithParts(named));
    return ReadPaths(files, reading);
  }
  ASSIGN_OR_RETURN(const Files features, find(source.features()));
  ASSIGN_OR_RETURN(const Files labels, find(source.labels()));
  return ReadPairs(features, labels, reading);
}

}  // namespace accrual
