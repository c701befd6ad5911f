cmake_minimum_required(VERSION 3.21)
project(score LANGUAGES C)

find_package(bcsdk 0.1 REQUIRED)
add_executable(score score.c)
target_link_libraries(score PRIVATE bcsdk::kernels)
