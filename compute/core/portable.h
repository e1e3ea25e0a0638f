/* Marks a function that both the host and CUDA kernels compile. */
#pragma once

#ifdef __CUDACC__
#define TD_PORTABLE static inline __host__ __device__
#else
#define TD_PORTABLE static inline
#endif
