# The program in which a server runs a group's collectives. It is a client of rank 0's server.
enable_language(CXX)
find_library(GLOO gloo REQUIRED)

set(collective ${PROJECT_SOURCE_DIR}/compute/collective)
add_executable(tensord-gloo main.c ${collective}/gloo/mesh.cc ${collective}/peers.c)
target_compile_definitions(tensord-gloo PRIVATE TD_PROCESSOR="${CMAKE_SYSTEM_PROCESSOR}")
target_compile_features(tensord-gloo PRIVATE cxx_std_17)
target_compile_options(tensord-gloo PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>)
# To vectorise the reductions.
set_source_files_properties(${collective}/gloo/mesh.cc PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(tensord-gloo PRIVATE td_client ${GLOO})
add_dependencies(tensord tensord-gloo)
install(TARGETS tensord-gloo)
