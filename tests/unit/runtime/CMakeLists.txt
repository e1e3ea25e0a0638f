td_add_tests(runtime td_compute)
