cmake_minimum_required(VERSION 3.21)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
project(bcsdk VERSION ${version} LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(BUILD_SHARED_LIBS "Build the C library as a shared one" OFF)
option(BCSDK_PYTHON "Build the Python module, as a wheel always does" OFF)
option(BCSDK_TESTS "Build the native tests" OFF)
option(BCSDK_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(BCSDK_TEST_CPUS "" CACHE STRING "Models of qemu-x86_64 on which the native tests also run")

if(BCSDK_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -Og)  # compiles faster
  add_link_options(-fsanitize=address,undefined)
endif()
if(BCSDK_TESTS)
  enable_testing()
endif()

set(BCSDK_LIBRARY bcsdk_kernels)
add_subdirectory(kernels/native)
add_library(bcsdk::kernels ALIAS bcsdk_kernels)

if(BCSDK_PYTHON OR SKBUILD)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS kernels/bcsdk_kernels/bindings/*.cpp)
  # No link-time optimisation: it may inline code across instruction sets.
  pybind11_add_module(_native NO_EXTRAS ${bindings})
  # Instantiating pybind11 once, not for each file, saves minutes. Each file's `binding` is renamed.
  set_target_properties(_native PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 UNITY_BUILD_UNIQUE_ID binding)
  target_link_libraries(_native PRIVATE bcsdk_kernels)
  install(TARGETS _native DESTINATION bcsdk_kernels)
  # `bcsdk compile` copies these into the projects that it writes.
  install(DIRECTORY kernels/native DESTINATION bcsdk_kernels/sources/kernels PATTERN tests EXCLUDE)
  install(FILES cmake/aarch64.cmake DESTINATION bcsdk_kernels/sources/cmake)
else()
  include(cmake/package.cmake)
endif()
