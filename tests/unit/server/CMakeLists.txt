td_add_tests(server td_server td_compute)
