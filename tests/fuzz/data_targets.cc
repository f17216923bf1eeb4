#include <absl/log/absl_check.h>
#include <absl/strings/escaping.h>
#include <png.h>
#include <sys/mman.h>
#include <turbojpeg.h>
#include <zlib.h>

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/job/job.h"
#include "data/array/array_file.h"
#include "data/data_file.h"
#include "data/job_data.h"
#include "data/test_files.h"
#include "model/job_graph.h"
#include "tests/fuzz/target.h"

namespace accrual {
namespace {

using namespace std::string_literals;

constexpr int kClasses = 2;

void CheckSound(const Dataset& dataset) {
  ABSL_CHECK_GT(dataset.rows(), 0);
  ABSL_CHECK_OK(ForEachRow(dataset, [](std::span<const float> row) {
    ABSL_CHECK(std::ranges::none_of(row, [](float value) { return std::isnan(value); }));
  }));
  for (uint32_t row = 0; row < dataset.rows() && dataset.target_count() > 0; ++row) {
    float label = -1;
    dataset.GatherTargets({&row, 1}, &label);
    ABSL_CHECK(label >= 0 && label < kClasses && label == std::floor(label)) << label;
  }
}

// Reads the bytes as a job's training data, and as the input of a prediction.
auto AsData(const std::string& input, const std::string& settings) {
  const std::string text =
      absl::StrCat("{optimizer: {lr: 1}, model: {input: ", input,
                   ", layers: [flatten, linear: {out_features: ", kClasses,
                   "}]}, data: {train: {path: x}, standardize: false, ", settings, "}}");
  const JobFile file = ParseJob(text, "job").value();
  return [job = file.job, graph = BuildGraph(file).value()](std::string_view bytes) mutable {
    const FileDescriptor memory(memfd_create("input", MFD_CLOEXEC));
    ABSL_CHECK_OK(WriteAll(memory, bytes, "input"));
    job.mutable_data()->mutable_train()->set_path(0, absl::StrCat("/proc/self/fd/", memory.get()));
    const auto unlabelled = LoadOtherData(job, graph, {}, job.data().train(), /*labelled=*/false);
    ABSL_CHECK(IsClean(unlabelled.status())) << unlabelled.status();
    if (unlabelled.ok()) CheckSound(*unlabelled);
    ASSIGN_OR_RETURN(const JobData data, LoadJobData(job, graph, std::nullopt));
    CheckSound(data.train);
    const auto again =
        LoadOtherData(job, graph, data.preprocessing, job.data().train(), /*labelled=*/true);
    ABSL_CHECK(IsClean(again.status())) << again.status();
    if (again.ok()) CheckSound(*again);
    return absl::OkStatus();
  };
}

// The same for a model that follows from the table, with one-hot inputs or an embedding.
absl::Status RunColumns(std::string_view bytes) {
  const FileDescriptor memory(memfd_create("input", MFD_CLOEXEC));
  ABSL_CHECK_OK(WriteAll(memory, bytes, "input"));
  const JobFile file =
      ParseJob(absl::StrCat("{optimizer: {lr: 1}, model: {layers: [",
                            bytes.size() % 2 == 0 ? "" : "embedding: {dim: 2}, ",
                            "linear: {out_features: ", kClasses, "}]}, data: {standardize: false, ",
                            "train: {path: /proc/self/fd/", memory.get(), "}}}"),
               "job")
          .value();
  const auto make_graph = [&](const v1::Preprocessing& found) { return BuildGraph(file, found); };
  ASSIGN_OR_RETURN(const JobData data,
                   LoadJobData(file.job, {}, std::nullopt, {.make_graph = make_graph}));
  CheckSound(data.train);
  ABSL_CHECK_EQ(data.train.feature_count(), data.made_graph.input_shape(0));
  ABSL_CHECK_EQ(data.train.key_count(), data.made_graph.tables_size());
  for (const bool labelled : {false, true}) {
    const auto again = LoadOtherData(file.job, data.made_graph, data.preprocessing,
                                     file.job.data().train(), labelled);
    ABSL_CHECK(IsClean(again.status())) << again.status();
    if (again.ok()) CheckSound(*again);
  }
  return absl::OkStatus();
}

absl::Status RunArray(std::string_view bytes) {
  SpoolBudget budget;
  ASSIGN_OR_RETURN(const Bytes file, Gunzip({bytes, nullptr}, budget));
  ASSIGN_OR_RETURN(const Array array, ParseArray(file, "x", budget));
  std::vector<float> values(ElementCount(array.shape));
  ABSL_CHECK_EQ(values.size() * ElementBytes(array.type), array.bytes.view.size());
  array.Read(0, values);
  return absl::OkStatus();
}

absl::Status RunImage(std::string_view bytes) {
  v1::Data data;
  data.mutable_augment()->set_flip(true);
  data.mutable_augment()->set_random_crop(2);
  if (bytes.size() % 3 == 0) data.mutable_augment()->add_random_resized_crop(0.1);
  Image image;
  RETURN_IF_ERROR(DecodeImage(bytes, bytes.size() % 2 == 0 ? 1 : 3, image));
  std::vector<float> out(size_t{5} * 7 * image.channels, -1);
  Resampler().Render(image, ChooseView(data, {image.height, image.width}, {5, 7}, bytes.size()),
                     out.data());
  ABSL_CHECK(std::ranges::all_of(out, [](float value) { return value >= 0 && value < 256; }));
  return absl::OkStatus();
}

std::string Png(png_uint_32 format) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.width = image.height = 3;
  image.format = format;
  const std::vector<uint16_t> pixels(64, 0x1234);
  std::string file(1024, '\0');
  size_t size = file.size();
  ABSL_CHECK(png_image_write_to_memory(&image, file.data(), &size, 0, pixels.data(), 0, nullptr));
  return file.substr(0, size);
}

// By an eXIf chunk after its pixels.
std::string TurnedPng() {
  std::string chunk = "eXIfMM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0\6\0\0"s;
  const uLong sum = crc32_z(0, reinterpret_cast<const Bytef*>(chunk.data()), chunk.size());
  for (int shift = 24; shift >= 0; shift -= 8) chunk += static_cast<char>(sum >> shift);
  std::string file = Png(PNG_FORMAT_LINEAR_Y);
  return file.insert(file.size() - 12, "\0\0\0\x16"s + chunk);
}

// Turned on its side by its EXIF segment.
std::string Jpeg(TJPF format) {
  const std::unique_ptr<void, void (*)(tjhandle)> encoder(tj3Init(TJINIT_COMPRESS), tj3Destroy);
  tj3Set(encoder.get(), TJPARAM_QUALITY, 50);
  tj3Set(encoder.get(), TJPARAM_SUBSAMP, TJSAMP_420);
  tj3Set(encoder.get(), TJPARAM_OPTIMIZE, 1);
  const std::vector<uint8_t> pixels(256, 99);
  unsigned char* bytes = nullptr;
  size_t size = 0;
  ABSL_CHECK_EQ(tj3Compress8(encoder.get(), pixels.data(), 9, 0, 6, format, &bytes, &size), 0);
  std::string file(reinterpret_cast<char*>(bytes), size);
  tj3Free(bytes);
  return file.insert(2,
                     "\xff\xe1\0\x1e"
                     "Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0\6\0\0"s);
}

std::string Unbase(std::string_view text) {
  std::string bytes;
  ABSL_CHECK(absl::Base64Unescape(text, &bytes));
  return bytes;
}

std::string Unpack(std::string_view text) {
  const std::string packed = Unbase(text);
  SpoolBudget budget;
  return std::string(Gunzip({packed, nullptr}, budget).value().view);
}

std::string Utf16(std::string_view ascii) {
  std::string text = "\xff\xfe";
  for (const char c : ascii) text += {c, '\0'};
  return text;
}

// With a column that only numbers the rows.
std::string Numbered() {
  std::string text = "Id,a,y\n";
  for (int i = 0; i < 12; ++i) absl::StrAppend(&text, i, ",0.5,", i % 2, "\n");
  return text;
}

// From numpy.savez and numpy.savez_compressed, of x = [[1, 2]] and y = [1], and an IDX file from
// gzip.
constexpr std::string_view kNpz =
    "UEsDBC0AAAAAAAAAIQCcAuQb//////////8FABQAeC5ucHkBABAAggAAAAAAAACCAAAAAAAAAJNOVU1QWQEAdgB7J2Rl"
    "c2NyJzogJ3x1MScsICdmb3J0cmFuX29yZGVyJzogRmFsc2UsICdzaGFwZSc6ICgxLCAyKSwgfSAgICAgICAgICAgICAg"
    "ICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAKAQJQSwMELQAAAAAAAAAhAHuypsD/////"
    "/////wUAFAB5Lm5weQEAEACBAAAAAAAAAIEAAAAAAAAAk05VTVBZAQB2AHsnZGVzY3InOiAnfHUxJywgJ2ZvcnRyYW5f"
    "b3JkZXInOiBGYWxzZSwgJ3NoYXBlJzogKDEsKSwgfSAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg"
    "ICAgICAgICAgICAgICAgICAgICAgIAoBUEsBAi0DLQAAAAAAAAAhAJwC5BuCAAAAggAAAAUAAAAAAAAAAAAAAIABAAAA"
    "AHgubnB5UEsBAi0DLQAAAAAAAAAhAHuypsCBAAAAgQAAAAUAAAAAAAAAAAAAAIABuQAAAHkubnB5UEsFBgAAAAACAAIA"
    "ZgAAAHEBAAAAAA==";
constexpr std::string_view kCompressedNpz =
    "UEsDBC0AAAAIAAAAIQCcAuQb//////////8FABQAeC5ucHkBABAAggAAAAAAAABIAAAAAAAAAJvsF+obEMnIUMZQrZ6S"
    "WpxcpG6loF5Taqiuo6Cell9UUpSYF59flJIKEndLzClOBYoXZyQWpAL5GoY6CkaaOgq1CmQDLkYmAFBLAwQtAAAACAAA"
    "ACEAe7KmwP//////////BQAUAHkubnB5AQAQAIEAAAAAAAAARQAAAAAAAACb7BfqGxDJyFDGUK2eklqcXKRupaBeU2qo"
    "rqOgnpZfVFKUmBefX5SSChJ3S8wpTgWKF2ckFqQC+RqGOpo6CrUKFAAuRgBQSwECLQMtAAAACAAAACEAnALkG0gAAACC"
    "AAAABQAAAAAAAAAAAAAAgAEAAAAAeC5ucHlQSwECLQMtAAAACAAAACEAe7KmwEUAAACBAAAABQAAAAAAAAAAAAAAgAF/"
    "AAAAeS5ucHlQSwUGAAAAAAIAAgBmAAAA+wAAAAAA";
constexpr std::string_view kGzippedIdx = "H4sIAAAAAAAC/2Ng4GBkYGBgYmQCAHT8iWIKAAAA";

// From PyArrow and gzip, of a = ['u', null, 'v'] as a dictionary, b = [1.5, 2, null] and y = [0, 1,
// 0].
constexpr std::string_view kParquet =
    "H4sIAAAAAAACA3WRwUoDMRCGJ9kYylJwkU5oYA+5NFiwpQpFDwvqfQ/Fcy/bslAL2jW1K30fzz6Oz+AjeHSy66qldkjm"
    "z2Tmm5Bkcnt3jgI72ElJ4ASAAcDGuxIlhhhOSTjNqMrHlAiOWMApMmgaqLbP6+/FzUE0OIDW53r7RWEHlaxCdTqGrlzP"
    "F/lDhhKw3eNdlvUg9TUY+mgGKLxuQUkd68RCjG09BhlpKkXaVUu1tFe21T/z7ZEDuYgkUUJLbbmgXp4KG2pWUaUq7Ruz"
    "bg/r/4VEA21/oFduP9i/FEii1DtX0rZI4NQUmXva5M+DeVEMMudWL6bM3fp+9WguLoej4UgndNN6wDE92oR+8AuU7pEf"
    "xgEAAA==";
constexpr std::string_view kArrowStream =
    "H4sIAAAAAAACA3VSS07DQAx9k5mkFZpFFxGaBYseo7t20WUXXAHOAEhILDkMB+IQHIHd8Ow4aWIaR45j+z3/lFprRQB2"
    "ELlDRocWW35RQkKiuRAjNlI/qWeq+N/CRWiE21tMadR36ovmEU6Q+j2rdtiwg3hDvxDFFsd9Jk6wnUYaYsvElTrGbaWn"
    "1H5w/Cfqlo9E5Z3Vz9SN+gLbazZNPI5av2wPKKe3S2Tlo0maK5YfLjTUH29XiEyWuVi8wVUi1iWb3Zmd84Lzb8Vf3657"
    "/Cz2uF/uEZPu8DhVWc79YTPMZ+1cz2H/5dzF5fcufnCzH1x+vE90ddb8UdobN/mP+z3axwkreMz+A7F/+dPnmxgDAAA=";
constexpr std::string_view kArrowFile =
    "H4sIAAAAAAACA91UvU7DQAz+LndJI3RDhgjdwNCRla0bqcTAUImqCzN9BkBCYuRhGHkYBh6BkZENbJ+TJqZ5AVw5jn++"
    "72z32vVud3N7AfyQwAENWE4QUaFETW8kLiCQ2VANW0/6QnpFyv47Y+EKxrYaExjpE+m95OE6MH9LrBUWdAJ7+Tzn2SaD"
    "3VMd11YSKag2DVjmUWzJZzL3mcHfkdb04Sg/o/iRdCE+ly0lGwYc7+FV54BgWt1EFDyKILmk+byhzN/vLlFl0MxG4wUO"
    "4jEvUW2jdoxzxj8Wf3g8zPE5meN0OocPMsN2YJn2/aw9jHutzJl5/mnfyeSXJr4yva9Mvt+PNzxzfi/lkZ38rfu+1JcO"
    "M/UY3YP+e8h3oJZbl+cMuKbnud43xn4owZfit4a70fybmfe//6Y6Aq3lP+YXFg3fmmoEAAA=";

}  // namespace

std::vector<FuzzTarget> DataTargets() {
  return {
      {"array",
       {NpyFile({2, 1}, {1.5, -2}), Unbase(kNpz), Unbase(kCompressedNpz), Unbase(kGzippedIdx),
        RawNpyFile(R"({"shape":(2L,3L),"fortran_order":True,"descr":">u1"})", "\1\4\2\5\3\6"),
        "\0\0\x0b\x02\0\0\0\x01\0\0\0\x02\x01\x02\xff\xfe"s},
       RunArray},
      {"table",
       {"a,b,label\n1,2.5,cat\n-3e2,true,\"d\"\"o\ng\"\n",
        "sep=;\r\nTitle;;\r\n\r\nA;B;Y\r\n1,5;2;0\r\n3;4,25;1",
        "\xef\xbb\xbf,a,b,class,\n0,1,2,-1,\n1,3,4,+1,\n", Utf16("a\tb\ty\n1\t2\tu\n3\t4\tv\n"),
        "y  a  b\n\xe9 1 2\n\xc3\xa0 3 4\n", Unbase(kNpz),
        "a  b\ty\n\u22121 \t2  01\n3\u00a0 4\t1\n", Numbered()},
       AsData("[2]", "format: csv")},
      {"columns",
       {"a,b,c,label\nred,1.5,x y,0\n?,NA,\"z,\",1\nblue,,7,\nred,3,x y,1\n",
        "Id;a;y\n1;caf\xe9;u\n2;;NA\n3;th\xc3\xa9;v\n"},
       RunColumns},
      {"arrow", {Unpack(kParquet), Unpack(kArrowStream), Unpack(kArrowFile)}, RunColumns},
      {"libsvm",
       {"1 1:0.5 4:2\n0\n0 qid:3 3:1e-3 2:1 # note\r\n", "# title\n+1 0:1\n-1 3:2"},
       AsData("[4]", "format: libsvm")},
      {"cifar",
       {std::string(size_t{2} * 3073, '\1')},
       AsData("[3, 8, 8]", "format: cifar10, resize: 9, augment: {flip: true}")},
      {"image",
       {Png(PNG_FORMAT_RGBA), Png(PNG_FORMAT_LINEAR_Y), TurnedPng(), Jpeg(TJPF_RGB),
        Jpeg(TJPF_CMYK)},
       RunImage},
  };
}

}  // namespace accrual
