# Defines the library that BCSDK_LIBRARY names: that of all kernels, or that of a compiled model.
# src/ is compiled once for any CPU; simd/ once per instruction set.
file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS simd/*.cpp)
set(warnings -Wall -Wextra -Wno-psabi)

find_package(Threads REQUIRED)
add_library(${BCSDK_LIBRARY} ${portable_sources})
target_include_directories(${BCSDK_LIBRARY}
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE .)
target_compile_options(${BCSDK_LIBRARY} PRIVATE ${warnings})
target_link_libraries(${BCSDK_LIBRARY} PRIVATE Threads::Threads)
if(NOT BUILD_SHARED_LIBS)
  # The C compiler links no C++ library by itself.
  set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
  list(REMOVE_ITEM runtime ${CMAKE_C_IMPLICIT_LINK_LIBRARIES})
  target_link_libraries(${BCSDK_LIBRARY} INTERFACE "$<$<LINK_LANGUAGE:C>:${runtime}>")
endif()

function(add_instruction_set name)
  set(objects ${BCSDK_LIBRARY}_${name})
  add_library(${objects} OBJECT ${simd_sources})
  target_include_directories(${objects} PRIVATE include .)
  target_compile_definitions(${objects} PRIVATE BCSDK_TARGET=${name})
  target_compile_options(${objects} PRIVATE ${warnings} -fno-math-errno ${ARGN})
  target_sources(${BCSDK_LIBRARY} PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

# Keep these flags in step with the CPU checks in src/runtime.cpp.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
else()
  add_instruction_set(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mbmi -mbmi2)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi
                      -mavx512vnni)
  if(BCSDK_SANITIZE)
    file(STRINGS /proc/cpuinfo cpu_flags REGEX avx512vbmi)
    if(NOT cpu_flags)  # instrumenting code that cannot run here would take minutes
      target_compile_options(${BCSDK_LIBRARY}_avx512 PRIVATE -fno-sanitize=all -O0 -g0)
    endif()
  endif()
endif()

if(BCSDK_TESTS)
  file(GLOB tests CONFIGURE_DEPENDS tests/*.cpp)
  foreach(source ${tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${BCSDK_LIBRARY})
    add_test(NAME ${name} COMMAND ${name})
    foreach(cpu ${BCSDK_TEST_CPUS})
      add_test(NAME ${name}-${cpu} COMMAND qemu-x86_64 -cpu ${cpu} $<TARGET_FILE:${name}>)
    endforeach()
  endforeach()
endif()
