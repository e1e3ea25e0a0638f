td_add_tests(npy td_npy)
