td_add_tests(msgpack td_msgpack)
