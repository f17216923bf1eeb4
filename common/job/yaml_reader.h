// Reads YAML into a message, guided by its descriptor and the rules on its fields.
#pragma once

#include <absl/status/statusor.h>
#include <google/protobuf/message.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace accrual {

// Where each key was written, so that later checks can point there.
class KeyLocations {
 public:
  KeyLocations() = default;
  explicit KeyLocations(std::string file) : file_(std::move(file)) {}

  // Line 0 is the command line.
  void Add(const std::string& key, int line) { lines_[key] = line; }

  bool InFile(const std::string& key) const { return lines_.contains(key) && lines_.at(key) > 0; }

  // "FILE:LINE: KEY", with the line of the nearest enclosing key that was written.
  std::string Describe(std::string_view key) const;

 private:
  std::string file_;
  std::map<std::string, int, std::less<>> lines_;
};

// Each of `overrides` is "dotted.key=value"; a number picks an item of a list, and the value
// `null` removes the key. `file` is only for messages.
absl::StatusOr<KeyLocations> ReadYaml(const std::string& text, const std::string& file,
                                      const std::vector<std::string>& overrides,
                                      google::protobuf::Message& message);

}  // namespace accrual
