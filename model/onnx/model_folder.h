#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <map>

#include "common/base/status.h"
#include "common/store/input_files.h"

namespace accrual::onnx {

// Where a model's external data lies. Many tensors share a file, so it opens each only once.
class ModelFolder {
 public:
  explicit ModelFolder(std::filesystem::path path) : path_(std::move(path)) {}

  absl::StatusOr<Bytes> Map(const std::filesystem::path& name) {
    if (!opened_.contains(name)) {
      ASSIGN_OR_RETURN(Bytes file, files_.Map(path_ / name.lexically_normal()));
      opened_[name] = std::move(file);
    }
    return opened_[name];
  }

 private:
  std::filesystem::path path_;
  InputFiles files_ = InputFiles::Patient();
  std::map<std::filesystem::path, Bytes> opened_;
};

}  // namespace accrual::onnx
