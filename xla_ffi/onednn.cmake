# Links oneDNN into `core`, or the stand-in where there is none. Sets `onednn_source` to "wheel",
# "none" or the library's path, and `onednn_run_path`.
set(onednn_source "none")
set(onednn_run_path "")

function(find_in_wheel result wheel name)
  ask_python(path "import importlib.metadata as m
print(next(f for f in m.files('${wheel}') if f.as_posix().endswith('${name}')).locate().resolve())")
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

if(JAXINT8_ONEDNN STREQUAL "wheel")
  # No run path is recorded: at run time Python finds the wheel's library and loads it first.
  find_in_wheel(onednn_header onednn-devel-cpu-gomp /oneapi/dnnl/dnnl.hpp)
  find_in_wheel(onednn_library onednn-cpu-gomp /libdnnl.so.3)
  find_package(OpenMP COMPONENTS CXX)
  if(onednn_header AND onednn_library AND OpenMP_CXX_FOUND)
    set(onednn_source "wheel")
  else()
    message(WARNING "jaxint8: oneDNN needs the onednn-devel-cpu-gomp wheel and OpenMP")
  endif()
elseif(NOT JAXINT8_ONEDNN STREQUAL "none")
  find_file(onednn_header oneapi/dnnl/dnnl.hpp PATHS "${JAXINT8_ONEDNN}/include"
            NO_DEFAULT_PATH NO_CACHE)
  find_library(onednn_library dnnl PATHS "${JAXINT8_ONEDNN}"
               PATH_SUFFIXES lib lib64 "lib/${CMAKE_LIBRARY_ARCHITECTURE}" NO_DEFAULT_PATH NO_CACHE)
  if(NOT onednn_header OR NOT onednn_library)
    message(FATAL_ERROR "JAXINT8_ONEDNN is '${JAXINT8_ONEDNN}'. It must be 'wheel', 'none', or an "
                        "absolute path with include/oneapi/dnnl/dnnl.hpp and lib/libdnnl under it.")
  endif()
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  set(onednn_source "${onednn_library}")
  cmake_path(GET onednn_library PARENT_PATH onednn_run_path)
endif()

message(STATUS "jaxint8: oneDNN is ${onednn_source}")
if(onednn_source STREQUAL "none")
  target_sources(core PRIVATE gemm/onednn_absent.cc)
else()
  string(REGEX REPLACE "/oneapi/dnnl/dnnl.hpp$" "" onednn_include "${onednn_header}")
  target_sources(core PRIVATE gemm/onednn.cc gemm/onednn_primitive.cc)
  target_include_directories(core SYSTEM PRIVATE "${onednn_include}")
  target_link_libraries(core PRIVATE "${onednn_library}" OpenMP::OpenMP_CXX)
endif()
