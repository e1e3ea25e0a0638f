add_subdirectory(vector)

# Only OpenBLAS's header is needed to build; blas.c loads the library when it is first used.
pkg_check_modules(OPENBLAS REQUIRED openblas)
target_include_directories(td_compute SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIRS})
target_link_libraries(td_compute PUBLIC ${CMAKE_DL_LIBS})
