cmake_minimum_required(VERSION 3.18)
project(jaxcoll LANGUAGES CXX)

option(JAXCOLL_WERROR "Treat compiler warnings as errors" OFF)
option(JAXCOLL_TESTS "Build the C++ tests in place of the Python module" OFF)
set(JAXCOLL_SANITIZE "" CACHE STRING "The value of -fsanitize=, such as thread")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "jaxcoll: only Linux is supported. On Windows, use WSL 2.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

if(JAXCOLL_SANITIZE)
  add_compile_options(-fsanitize=${JAXCOLL_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${JAXCOLL_SANITIZE})
endif()

add_library(jaxcoll_options INTERFACE)
target_include_directories(jaxcoll_options INTERFACE xla_ffi)
# No fused multiply-add, so that every instruction set gives the same bits.
target_compile_options(jaxcoll_options INTERFACE
  -Wall -Wextra -ffp-contract=off -fno-trapping-math $<$<BOOL:${JAXCOLL_WERROR}>:-Werror>)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12")
  # GCC 12 wrongly reports overlapping copies inside std::string's operator+.
  target_compile_options(jaxcoll_options INTERFACE -Wno-restrict)
endif()

# Compiles each directory's files as one, which halves the time. Their private names must differ.
function(compile_by_directory target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_filename_component(directory ${source} DIRECTORY)
    string(REPLACE ${PROJECT_SOURCE_DIR}/ "" group ${directory})
    string(REGEX REPLACE "^/.*/" "" group ${group})  # Outside the project, the last part is enough.
    string(MAKE_C_IDENTIFIER ${group} group)
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${group})
  endforeach()
endfunction()

# The core knows neither XLA nor Python.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS xla_ffi/*.cc)
file(GLOB_RECURSE module_sources CONFIGURE_DEPENDS xla_ffi/bindings/*.cc)
file(GLOB kernel_sources CONFIGURE_DEPENDS xla_ffi/cpu/kernels/*_kernels.cc)
list(REMOVE_ITEM core_sources ${kernel_sources} ${module_sources})
add_library(jaxcoll_core STATIC ${core_sources})
target_link_libraries(jaxcoll_core PUBLIC jaxcoll_options Threads::Threads ${CMAKE_DL_LIBS})
compile_by_directory(jaxcoll_core)
include(xla_ffi/gpu/runtime/embed.cmake)
embed_cuda_sources(jaxcoll_core)

function(add_instruction_set namespace name)
  add_library(kernels_${namespace} OBJECT ${kernel_sources})
  target_link_libraries(kernels_${namespace} PRIVATE jaxcoll_options)
  # These two of GCC's loop transformations undo the vectorisation, at up to 20 times the cost.
  target_compile_options(kernels_${namespace} PRIVATE ${ARGN}
    "$<$<CXX_COMPILER_ID:GNU>:-fno-loop-unroll-and-jam;-fno-tree-loop-distribute-patterns>")
  target_compile_definitions(kernels_${namespace} PRIVATE
    JAXCOLL_ISA=${namespace} JAXCOLL_ISA_NAME="${name}")
  target_sources(jaxcoll_core PRIVATE $<TARGET_OBJECTS:kernels_${namespace}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(baseline SSE2)
  add_instruction_set(avx2 AVX2 -mavx2 -mf16c)
  add_instruction_set(avx512 AVX-512
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
else()
  add_instruction_set(baseline NEON)
endif()

if(NOT SKBUILD)
  add_subdirectory(benchmarks/scale EXCLUDE_FROM_ALL)
endif()

if(JAXCOLL_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
  return()
endif()

# A wheel for Python 3.12 or later asks for the stable ABI, in pyproject.toml.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

function(find_python_package variable package)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "jaxcoll: the build needs ${package}. Run: pip install ${package}")
  endif()
  set(${variable} ${directory} PARENT_SCOPE)
endfunction()

find_python_package(jaxlib_directory jaxlib)
find_python_package(nanobind_directory nanobind)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_directory}/cmake NO_DEFAULT_PATH)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS jaxcoll/_version.py)
file(STRINGS jaxcoll/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "\".*\"" quoted_version "${version_line}")

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jaxcoll
  ${module_sources})
target_include_directories(_native SYSTEM PRIVATE ${jaxlib_directory}/include)
target_compile_definitions(_native PRIVATE JAXCOLL_VERSION=${quoted_version})
target_link_libraries(_native PRIVATE jaxcoll_core)
compile_by_directory(_native)
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    compile_by_directory(${library})
  endif()
endforeach()
install(TARGETS _native LIBRARY DESTINATION jaxcoll)

# Under `jaxcoll run`, JAX finds it there if Python has not run it as sitecustomize.
install(FILES jaxcoll/_src/cli/run/site/sitecustomize.py DESTINATION jax_plugins RENAME jaxcoll_run.py)
