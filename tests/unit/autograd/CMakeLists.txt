td_add_tests(autograd td_compute)
