cmake_minimum_required(VERSION 3.22)
project(jaxint8_native_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(JAXINT8_EXTENSION OFF)
add_subdirectory(../../xla_ffi core)

foreach(name attention base engines int4 operators programs steps weights winograd)
  add_executable(test_${name} test_${name}.cc)
  target_link_libraries(test_${name} PRIVATE core)
endforeach()

# Kernels take most of the time to compile, so those that will not run get no sanitizer.
foreach(isa ${IDLE_ISAS})
  set_property(SOURCE ../../xla_ffi/kernels/${isa}.cc TARGET_DIRECTORY core APPEND PROPERTY
    COMPILE_OPTIONS -O0 -g0 -fno-sanitize=all)
endforeach()
