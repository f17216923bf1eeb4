#pragma once

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <functional>
#include <map>

#include "common/base/disk.h"

namespace accrual {

// A disk for tests on one thread.
class MemoryDisk : public Disk {
 public:
  std::string PathOf(std::string_view name) const override { return absl::StrCat("out/", name); }
  bool Has(std::string_view name) const override { return files.contains(name); }

  absl::StatusOr<std::vector<std::string>> List(std::string_view folder) const override {
    const std::string prefix = absl::StrCat(folder, "/");
    std::vector<std::string> names;
    for (const auto& [name, content] : files) {
      if (name.starts_with(prefix)) names.push_back(name.substr(prefix.size()));
    }
    return names;
  }

  absl::StatusOr<Bytes> Read(std::string_view name) const override {
    const auto found = files.find(name);
    if (found == files.end()) return absl::InvalidArgumentError(PathOf(name) + ": is missing");
    return Bytes::Of(found->second);
  }

  absl::Status Write(std::string_view name, const std::vector<std::string_view>& parts) override {
    if (full) return NoSpace(name);
    files[std::string(name)] = absl::StrJoin(parts, "");
    return absl::OkStatus();
  }

  absl::Status WriteEnd(std::string_view name, size_t offset, std::string_view text) override {
    std::string& file = files[std::string(name)];
    file.resize(std::min(offset, file.size()));
    if (full) return NoSpace(name);
    file += text;
    return absl::OkStatus();
  }

  absl::Status Sync(std::string_view) override { return absl::OkStatus(); }

  absl::Status Rename(std::string_view from, std::string_view to) override {
    std::map<std::string, std::string, std::less<>> moved;
    std::erase_if(files, [&](const auto& entry) {
      const auto& [name, content] = entry;
      if (name != from && !name.starts_with(absl::StrCat(from, "/"))) return false;
      moved[absl::StrCat(to, name.substr(from.size()))] = content;
      return true;
    });
    for (const auto& [name, content] : moved) files[name] = content;
    return moved.empty() ? absl::NotFoundError(PathOf(from) + ": is missing") : absl::OkStatus();
  }

  absl::Status Remove(std::string_view name) override {
    files.erase(std::string(name));
    return absl::OkStatus();
  }

  // It has only one writer, and so nobody to lock out.
  absl::Status BeginTerm(int shard, int64_t term, std::string_view text) override {
    const std::string name = TermFile(shard, term);
    const auto found = files.find(name);
    if (found == files.end()) return Write(name, {text});
    return found->second == text ? absl::OkStatus() : absl::AlreadyExistsError(PathOf(name));
  }

  absl::Status Put(std::string_view name, std::string_view text) override {
    return Write(name, {text});
  }

  absl::StatusOr<std::string> Get(std::string_view name) const override {
    const auto found = files.find(name);
    if (found == files.end()) return absl::NotFoundError(PathOf(name) + ": is missing");
    return found->second;
  }

  std::map<std::string, std::string, std::less<>> files;
  bool full = false;

 private:
  absl::Status NoSpace(std::string_view name) const {
    return absl::UnavailableError(PathOf(name) + ": cannot write it: No space left on device");
  }
};

}  // namespace accrual
