td_add_tests(gemm td_compute)
