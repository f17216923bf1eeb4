#include "common/base/encoding.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>
#include <unicode/unistr.h>
#include <utf8_validity.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>

namespace accrual {

std::string WideEncoding(std::string_view file) {
  // The confidence with which ICU reports arbitrary bytes as UTF-16.
  constexpr int kNoEvidence = 10;
  // ICU looks at 30 bytes, for a byte-order mark or ASCII. A table's header may have neither, but
  // its last row has ASCII.
  constexpr size_t kStart = 4;
  constexpr size_t kEnd = 23;
  const size_t skipped = (std::max(file.size(), kStart + kEnd) - kStart - kEnd) / 4 * 4;
  const std::string sample =
      absl::StrCat(file.substr(0, kStart), absl::ClippedSubstr(file, kStart + skipped));
  UErrorCode error = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&error));
  ucsdet_setText(detector.getAlias(), sample.data(), static_cast<int32_t>(sample.size()), &error);
  int32_t count = 0;
  const UCharsetMatch** matches = ucsdet_detectAll(detector.getAlias(), &count, &error);
  // The best come first. Its guesses at narrow encodings need prose, which a table does not have.
  for (const UCharsetMatch* match : std::span(matches, count)) {
    std::string name = ucsdet_getName(match, &error);
    if ((name.starts_with("UTF-16") || name.starts_with("UTF-32")) &&
        ucsdet_getConfidence(match, &error) > kNoEvidence) {
      return name;
    }
  }
  return "";
}

bool ConvertToUtf8(std::string_view text, const std::string& encoding,
                   absl::FunctionRef<void(std::string_view)> consume) {
  UErrorCode error = U_ZERO_ERROR;
  const icu::LocalUConverterPointer from(ucnv_open(encoding.c_str(), &error));
  const icu::LocalUConverterPointer to(ucnv_open("UTF-8", &error));
  ucnv_setToUCallBack(from.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &error);
  std::array<UChar, 1024> pivot;
  UChar* pivot_read = pivot.data();
  UChar* pivot_written = pivot.data();
  std::array<char, 4096> block;
  const char* in = std::to_address(text.begin());
  for (const char* end = std::to_address(text.end()); U_SUCCESS(error) != 0;) {
    // ICU takes less than 2 GiB at once.
    const char* limit = in + std::min<ptrdiff_t>(end - in, ptrdiff_t{1} << 30);
    char* out = block.data();
    ucnv_convertEx(to.getAlias(), from.getAlias(), &out, std::to_address(block.end()), &in, limit,
                   pivot.data(), &pivot_read, &pivot_written, std::to_address(pivot.end()),
                   /*reset=*/0, /*flush=*/static_cast<UBool>(limit == end), &error);
    consume(std::string_view(block.data(), out));
    if (U_SUCCESS(error) != 0 && limit == end) return true;
    if (error == U_BUFFER_OVERFLOW_ERROR) error = U_ZERO_ERROR;
  }
  return false;
}

std::string DecodeName(std::string_view name) {
  if (utf8_range::IsStructurallyValid(name)) return std::string(name);
  // Windows-1252 leaves these out, and stored runs have names with them in Latin-1.
  const bool latin = name.find_first_of("\x81\x8d\x8f\x90\x9d") != std::string_view::npos;
  std::string decoded;
  ConvertToUtf8(name, latin ? "ISO-8859-1" : "windows-1252",
                [&](std::string_view part) { decoded += part; });
  return decoded;
}

std::string ComparableName(std::string_view utf8) {
  UErrorCode error = U_ZERO_ERROR;
  icu::UnicodeString name = icu::UnicodeString::fromUTF8(utf8);
  if (const icu::Normalizer2* composer = icu::Normalizer2::getNFCInstance(error)) {
    name = composer->normalize(name, error);
  }
  int32_t begin = 0;
  int32_t end = name.length();
  while (begin < end && u_isUWhiteSpace(name[begin]) != 0) ++begin;
  while (begin < end && u_isUWhiteSpace(name[end - 1]) != 0) --end;
  std::string comparable;
  return name.tempSubStringBetween(begin, end).toUTF8String(comparable);
}

std::string FoldedName(std::string_view utf8) {
  UErrorCode error = U_ZERO_ERROR;
  icu::UnicodeString name = icu::UnicodeString::fromUTF8(ComparableName(utf8));
  if (const icu::Normalizer2* folder = icu::Normalizer2::getNFKCCasefoldInstance(error)) {
    name = folder->normalize(name, error);
  }
  std::string folded;
  return name.toUTF8String(folded);
}

}  // namespace accrual
