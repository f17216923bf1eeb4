#pragma once

// Marks a function that both processors and GPUs run.
#ifdef __CUDACC__
#define ACCRUAL_HOST_DEVICE __host__ __device__
#else
#define ACCRUAL_HOST_DEVICE
#endif
