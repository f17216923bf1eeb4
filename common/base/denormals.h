#pragma once

#include <pmmintrin.h>

namespace accrual {

// Treats denormal floats as zero on this thread from now on. They arise as momentum decays, and
// cost some processors a hundred cycles each.
inline void FlushDenormals() {
  _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}

// The same for one scope, so that a kernel's bits do not depend on the thread that calls it.
class ScopedFlushDenormals {
 public:
  ScopedFlushDenormals() { FlushDenormals(); }
  ScopedFlushDenormals(const ScopedFlushDenormals&) = delete;
  ScopedFlushDenormals& operator=(const ScopedFlushDenormals&) = delete;
  ~ScopedFlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};

}  // namespace accrual
