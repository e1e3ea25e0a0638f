td_add_tests(engine td_compute)
