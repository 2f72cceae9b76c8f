cmake_minimum_required(VERSION 3.22)
project(jaxint8_native_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(JAXINT8_EXTENSION OFF)
add_subdirectory(../../xla_ffi core)

foreach(name attention base operators programs steps weights)
  add_executable(test_${name} test_${name}.cc)
  target_link_libraries(test_${name} PRIVATE core)
endforeach()
