// Text encodings and Unicode normalization, with ICU.
#pragma once

#include <absl/functional/function_ref.h>

#include <string>
#include <string_view>

namespace accrual {

// The name of a file's encoding if it is UTF-16 or UTF-32, with or without a byte-order mark.
// Otherwise empty.
std::string WideEncoding(std::string_view file);

// Passes the UTF-8 to `consume` in pieces. False if `text` is not valid in that encoding.
bool ConvertToUtf8(std::string_view text, const std::string& encoding,
                   absl::FunctionRef<void(std::string_view)> consume);

// A name as valid UTF-8. One that is not is taken as Windows-1252, as spreadsheets write it.
std::string DecodeName(std::string_view name);

// Normalizes a name for comparison: to NFC, since macOS decomposes accents, and without surrounding
// Unicode whitespace.
std::string ComparableName(std::string_view utf8);

// The same, and without case, width and other such differences that readers pass over.
std::string FoldedName(std::string_view utf8);

}  // namespace accrual
