// The stand-in is only worth having if it notices mistakes.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "kernels/cuda/kernels.h"

namespace accrual::cuda {
namespace {

struct Scene {
  Scene() {
    cudaSetDevice(0);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMalloc(reinterpret_cast<void**>(&device), sizeof(float));
  }

  void Download() { cudaMemcpyAsync(&host, device, sizeof(float), cudaMemcpyDeviceToHost, stream); }
  void CleanUp() const {
    cudaStreamDestroy(stream);
    cudaFree(device);
    cudaDeviceReset();
  }

  cudaStream_t stream = nullptr;
  float* device = nullptr;
  float host = 0;
};

TEST(StandInTest, PoisonsMemoryAndDefersWork) {
  Scene scene;
  scene.Download();
  cudaStreamSynchronize(scene.stream);
  EXPECT_TRUE(std::isnan(scene.host));
  LaunchFill(scene.stream, 7, scene.device, 1);
  scene.Download();
  EXPECT_TRUE(std::isnan(scene.host));
  cudaStreamSynchronize(scene.stream);
  EXPECT_EQ(scene.host, 7);
  scene.CleanUp();
}

void Misuse(void (*mistake)(Scene&)) {
  Scene scene;
  mistake(scene);
  scene.CleanUp();
}

TEST(StandInDeathTest, AbortsOnAMisuse) {
  EXPECT_DEATH(Misuse([](Scene& s) { LaunchFill(s.stream, 0, &s.host, 1); }), "not device memory");
  EXPECT_DEATH(Misuse([](Scene& s) { LaunchFill(s.stream, 0, s.device, 2); }), "past the end");
  EXPECT_DEATH(Misuse([](Scene& s) { LaunchFill(nullptr, 0, s.device, 1); }), "legacy stream");
  EXPECT_DEATH(Misuse([](Scene& s) {
                 s.Download();
                 cudaFree(s.device);
               }),
               "not device memory");
  EXPECT_DEATH(Misuse([](Scene& s) {
                 cudaStreamBeginCapture(s.stream, cudaStreamCaptureModeThreadLocal);
                 cudaStreamSynchronize(s.stream);
               }),
               "during a capture");
}

TEST(StandInDeathTest, AbortsOnALeak) {
  EXPECT_DEATH(Misuse([](Scene& s) { cudaMalloc(reinterpret_cast<void**>(&s.device), 4); }),
               "leak: 4 bytes");
  EXPECT_DEATH(Misuse([](Scene& s) { cudaStreamCreateWithFlags(&s.stream, 0); }), "leak: a stream");
  EXPECT_DEATH(Misuse([](Scene&) { std::exit(0); }), "was not reset");
}

}  // namespace
}  // namespace accrual::cuda
