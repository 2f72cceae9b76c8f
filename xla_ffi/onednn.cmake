# Links oneDNN into `core`, or the stand-in where there is none. Sets `onednn_run_path`, and for
# Intel's wheel `onednn_bundled` and `onednn_licences`, the files to install beside the extension.
set(onednn_run_path "")

function(find_in_wheel result wheel pattern)
  ask_python(paths "import importlib.metadata as m
print(*(f.locate().resolve() for f in m.files('${wheel}') if f.match('${pattern}')), sep=';')")
  set(${result} "${paths}" PARENT_SCOPE)
endfunction()

if(JAXINT8_ONEDNN STREQUAL "wheel")
  find_in_wheel(onednn_header onednn-devel-cpu-gomp oneapi/dnnl/dnnl.hpp)
  find_in_wheel(onednn_library onednn-cpu-gomp libdnnl.so.3)
  find_in_wheel(onednn_licences onednn-cpu-gomp share/doc/onednn/[LT]*)
  set(onednn_bundled "${onednn_library}")
  set(onednn_run_path "$ORIGIN")
  if(NOT onednn_header OR NOT onednn_library)
    message(WARNING "jaxint8: oneDNN needs the onednn-devel-cpu-gomp wheel, on x86-64 Linux")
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
  cmake_path(GET onednn_library PARENT_PATH onednn_run_path)
endif()

if(onednn_header AND onednn_library)
  message(STATUS "jaxint8: oneDNN is ${onednn_library}")
  string(REGEX REPLACE "/oneapi/dnnl/dnnl.hpp$" "" onednn_include "${onednn_header}")
  target_sources(core PRIVATE gemm/onednn.cc gemm/onednn_primitive.cc)
  target_include_directories(core SYSTEM PRIVATE "${onednn_include}")
  target_link_libraries(core PRIVATE "${onednn_library}" ${CMAKE_DL_LIBS})
else()
  message(STATUS "jaxint8: no oneDNN")
  target_sources(core PRIVATE gemm/onednn_absent.cc)
endif()
