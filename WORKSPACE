workspace(name = "accrual")

# Every dependency comes from the conda environment (environment.yml) or the
# CUDA toolkit, so Bazel downloads nothing. The marker below must stay: it stops
# Bazel from appending its Java, Python and auto-detected C++ toolchains, whose
# rule sets it would download.
# __SKIP_WORKSPACE_SUFFIX__

load("//bazel:conda.bzl", "conda_repository")
load("//bazel:cuda_repository.bzl", "cuda_repository")

# The copy that ships inside Bazel.
local_repository(
    name = "platforms",
    path = __embedded_dir__ + "/platforms",
)

conda_repository(name = "conda")

cuda_repository(name = "cuda")

register_toolchains("//bazel:cc_toolchain")
