td_add_tests(conv td_compute)
# The tests choose the instruction set that kernels see.
target_link_options(test-conv PRIVATE -Wl,--wrap=td_job_isa)
