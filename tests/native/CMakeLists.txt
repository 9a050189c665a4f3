# One binary holds every *_test.cc of this directory.

function(skip_or_fail reason)
  if("$ENV{CI}" STREQUAL "true")
    message(FATAL_ERROR "jaxcoll: the C++ tests cannot run: ${reason}")
  endif()
  message(WARNING "jaxcoll: skipping the C++ tests: ${reason}")
  add_test(NAME native_tests COMMAND false)
  set_tests_properties(native_tests PROPERTIES SKIP_RETURN_CODE 1)
  get_directory_property(targets DIRECTORY ${PROJECT_SOURCE_DIR} BUILDSYSTEM_TARGETS)
  set_target_properties(${targets} PROPERTIES EXCLUDE_FROM_ALL ON)
endfunction()

if(CMAKE_CROSSCOMPILING)
  # Debian's library is for the build's own processor, but its source comes with it.
  set(gtest /usr/src/googletest/googletest)
  add_library(gtest STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
  target_include_directories(gtest SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
  add_library(GTest::GTest ALIAS gtest)
  add_library(GTest::Main ALIAS gtest)
else()
  find_package(GTest QUIET)
endif()
if(NOT TARGET GTest::GTest)
  skip_or_fail("GoogleTest is missing. Install libgtest-dev or gtest-devel.")
  return()
endif()

# Before GCC 14 and Clang 18, the sanitizers crash at start on kernels that randomise more than 28
# bits of an address. Containers may forbid turning that off, so it is done only where it works.
execute_process(COMMAND setarch ${CMAKE_SYSTEM_PROCESSOR} -R true
  RESULT_VARIABLE setarch_failed OUTPUT_QUIET ERROR_QUIET)
if(CMAKE_CROSSCOMPILING)
  set(launcher ${CMAKE_CROSSCOMPILING_EMULATOR})
elseif(NOT setarch_failed)
  set(launcher setarch ${CMAKE_SYSTEM_PROCESSOR} -R)
endif()

if(JAXCOLL_SANITIZE)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe)
  file(WRITE ${probe}.cc "int main() {}\n")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -fsanitize=${JAXCOLL_SANITIZE} ${probe}.cc -o ${probe}
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    skip_or_fail("the compiler has no runtime for -fsanitize=${JAXCOLL_SANITIZE}. Install it.")
    return()
  endif()
  execute_process(COMMAND ${launcher} ${probe}
    TIMEOUT 20 RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    skip_or_fail("no program built with -fsanitize=${JAXCOLL_SANITIZE} starts here. \
Try: sudo sysctl vm.mmap_rnd_bits=28")
    return()
  endif()
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
add_library(test_support STATIC ${support_sources})
compile_by_directory(test_support)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC jaxcoll_core GTest::GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc)
if(CMAKE_CROSSCOMPILING)
  list(FILTER test_sources EXCLUDE REGEX "/ucx_test.cc$")  # It opens the system's library.
endif()
add_executable(native_tests ${test_sources})
target_link_libraries(native_tests PRIVATE test_support GTest::Main)

# Most of the time goes to compiling.
target_compile_options(native_tests PRIVATE -O0)
compile_by_directory(native_tests)

# The kernels must also be tested as they ship, vectorised. AddressSanitizer's checks prevent that.
if(NOT JAXCOLL_SANITIZE MATCHES "address")
  set_property(SOURCE ${kernel_sources} DIRECTORY ${PROJECT_SOURCE_DIR}
    APPEND PROPERTY COMPILE_OPTIONS -O3)
endif()

# CMake starts the binary through this, both to list the tests and to run them.
set_property(TARGET native_tests PROPERTY CROSSCOMPILING_EMULATOR ${launcher})

include(GoogleTest)
gtest_discover_tests(native_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 120)

# It has one thread, so ThreadSanitizer would find nothing.
if(NOT CMAKE_CROSSCOMPILING AND NOT JAXCOLL_SANITIZE STREQUAL "thread")
  set_target_properties(scale PROPERTIES EXCLUDE_FROM_ALL OFF)
  add_test(NAME Scale.CostsGrowAsTheoryAndPlanSay COMMAND ${launcher} $<TARGET_FILE:scale> 128 256)
  set_tests_properties(Scale.CostsGrowAsTheoryAndPlanSay PROPERTIES TIMEOUT 300)
endif()

if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(gpu)
  return()
endif()

# The kernels' tests alone, which take a third as long to compile.
set(source ${PROJECT_SOURCE_DIR}/xla_ffi)
file(GLOB kernel_test_sources CONFIGURE_DEPENDS
  *kernels_test.cc codec_test.cc half_test.cc packed_sums_test.cc
  support/exercise.cc support/counting_network.cc
  ${source}/core/*.cc ${source}/cpu/kernels/*.cc ${source}/cpu/algorithms/*.cc
  ${source}/fault/blame.cc ${source}/fault/lengths.cc ${source}/fault/signature.cc)
list(REMOVE_ITEM kernel_test_sources ${kernel_sources})
add_executable(kernel_tests EXCLUDE_FROM_ALL ${kernel_test_sources})
target_include_directories(kernel_tests PRIVATE .)
target_link_libraries(kernel_tests PRIVATE jaxcoll_options GTest::Main Threads::Threads)
compile_by_directory(kernel_tests)
target_sources(kernel_tests PRIVATE $<TARGET_OBJECTS:kernels_baseline>)
add_custom_target(test_kernels timeout 300 ${launcher} $<TARGET_FILE:kernel_tests> --gtest_filter=-Compressed*)
