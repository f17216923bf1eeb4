#include "data/table/plugin.h"

#include <absl/strings/str_cat.h>
#include <dlfcn.h>

#include <filesystem>

// A test links the plugin in. In the program, the addresses are null.
#pragma weak AccrualSplitRow
#pragma weak AccrualOpenTable

namespace accrual {

absl::StatusOr<TablePlugin> LoadTablePlugin() {
  TablePlugin plugin{&AccrualSplitRow, &AccrualOpenTable};
  if (plugin.split_row != nullptr) return plugin;
  std::error_code ignored;
  const std::filesystem::path path =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "libaccrual_csv.so";
  // It is never unloaded, because Arrow keeps exit handlers.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  const auto find = [&]<typename Function>(const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  if (library != nullptr && find("AccrualSplitRow", plugin.split_row) &&
      find("AccrualOpenTable", plugin.open_table)) {
    return plugin;
  }
  return absl::NotFoundError(
      absl::StrCat(dlerror(), "; to read tables, install the whole package"));
}

}  // namespace accrual
