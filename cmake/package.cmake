# Installs the kernels as a C library, for find_package(bcsdk) and the target bcsdk::kernels.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/bcsdk)
set_target_properties(bcsdk_kernels PROPERTIES
  EXPORT_NAME kernels
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # A shared library offers the C interface alone.
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: bcsdk_*; local: *; };\n")
  target_link_options(bcsdk_kernels PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)
endif()

install(TARGETS bcsdk_kernels EXPORT bcsdk INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY kernels/native/include/ TYPE INCLUDE)
install(EXPORT bcsdk NAMESPACE bcsdk:: FILE bcsdk-targets.cmake DESTINATION ${package})
write_basic_package_version_file(bcsdk-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/bcsdk-config.cmake ${PROJECT_BINARY_DIR}/bcsdk-config-version.cmake
  DESTINATION ${package})
