# Against the shared library, as users link it, and a real server.
td_add_tests(client tensord::client td_protocol)
target_sources(test-client PRIVATE ${PROJECT_SOURCE_DIR}/client/cli/private_server.c)
