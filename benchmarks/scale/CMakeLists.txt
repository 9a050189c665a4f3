add_executable(scale main.cc cases.cc ${PROJECT_SOURCE_DIR}/tests/native/support/counting_network.cc)
target_include_directories(scale PRIVATE ${PROJECT_SOURCE_DIR}/tests/native)
target_link_libraries(scale PRIVATE jaxcoll_core)
set_target_properties(scale PROPERTIES UNITY_BUILD ON)
