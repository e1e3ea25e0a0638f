td_add_tests(vector td_compute)
