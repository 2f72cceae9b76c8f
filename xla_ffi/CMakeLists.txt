cmake_minimum_required(VERSION 3.22)
project(jaxint8 LANGUAGES CXX)

set(JAXINT8_ONEDNN "wheel" CACHE STRING
    "'wheel' for Intel's wheels, 'none', or the prefix of an OpenMP or sequential oneDNN 3.2+")
option(JAXINT8_EXTENSION "Build the Python extension, not only the operators under it" ON)
option(JAXINT8_FOR_AUDITWHEEL "Leave oneDNN for auditwheel to add, under a name of its own" OFF)
option(JAXINT8_WERROR "Treat compiler warnings as errors" OFF)
set(JAXINT8_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")

# Apple numbers its Clang apart: its 12 is LLVM's 10.
set(oldest_GNU 9)
set(oldest_Clang 10)
set(oldest_AppleClang 12)
if(MSVC OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "jaxint8 needs GCC ${oldest_GNU} or Clang ${oldest_Clang} or newer, but "
    "${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. Install one "
    "and name it, as in: CXX=g++-12 pip install .")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

add_library(core STATIC
  base/profile.cc base/read_ahead.cc base/scratch.cc base/team.cc
  gemm/engine.cc gemm/isa.cc gemm/machine.cc gemm/multiply.cc gemm/select.cc gemm/stored.cc
  gemm/int4.cc gemm/int8.cc gemm/weights.cc
  operators/attention.cc operators/attention_head.cc operators/attention_mask.cc
  operators/attention_bundles.cc operators/attention_matrix.cc operators/attention_write.cc
  operators/attention_parts.cc operators/dense.cc operators/error_feedback.cc operators/heads.cc
  operators/experts.cc operators/look_up.cc operators/product.cc operators/recurrent.cc
  program/by_pixels.cc program/by_rows.cc program/check.cc program/read.cc program/resampling.cc
  program/run.cc program/stage.cc program/taps.cc program/usual_range.cc program/window.cc
  program/bands.cc program/depthwise.cc program/endings.cc program/kernel_names.cc
  program/convolve.cc program/reduce.cc program/tile_plan.cc program/tile_source.cc
  program/line_weights.cc program/pooled.cc program/tile_sums.cc
  program/chain.cc program/depthwise_tiles.cc program/window_codes.cc program/winograd.cc)
target_include_directories(core PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(core PUBLIC Threads::Threads)
# Fusing only where the source says so keeps results the same from one compiler to the next.
target_compile_options(core PUBLIC -Wall -Wextra -ffp-contract=off -fno-math-errno
                       $<$<BOOL:${JAXINT8_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 10)
  # It overlooks uses under `if constexpr`.
  target_compile_options(core PUBLIC -Wno-unused-but-set-variable)
endif()
if(JAXINT8_SANITIZE)
  target_compile_options(core PUBLIC -g1 -fsanitize=${JAXINT8_SANITIZE} -fno-sanitize-recover=all)
  target_link_options(core PUBLIC -fsanitize=${JAXINT8_SANITIZE})
endif()

# Only these files get instruction-set flags, so the rest runs on any CPU of the family.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(core PRIVATE JAXINT8_X86)
  target_sources(core PRIVATE kernels/avx2.cc kernels/avx512_bw.cc kernels/avx512_vnni.cc)
  set_source_files_properties(kernels/avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set(avx512 "-mfma;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
  set_source_files_properties(kernels/avx512_bw.cc PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(kernels/avx512_vnni.cc PROPERTIES COMPILE_OPTIONS
    "${avx512};-mavx512vnni")
else()
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    target_compile_definitions(core PRIVATE JAXINT8_ARM)
    target_sources(core PRIVATE kernels/neon.cc)
    set_source_files_properties(kernels/neon.cc PROPERTIES COMPILE_OPTIONS
      "-march=armv8.2-a+dotprod")
  endif()
  set(JAXINT8_ONEDNN "none")
endif()

# With every check inline, each ISA takes minutes to compile. Bounds are still checked.
if(JAXINT8_SANITIZE MATCHES "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  file(GLOB kernel_sources kernels/*.cc)
  set_property(SOURCE ${kernel_sources} APPEND PROPERTY COMPILE_OPTIONS
    --param=asan-instrumentation-with-call-threshold=0 -fno-sanitize-address-use-after-scope
    -fno-sanitize=null,pointer-overflow,object-size,vptr)
endif()

include(onednn.cmake)

if(JAXINT8_EXTENSION)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
  find_package(nanobind CONFIG REQUIRED)
  ask_python(jaxlib_dir
    "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])")
  if(NOT jaxlib_dir)
    message(FATAL_ERROR "jaxint8 needs jaxlib's headers, but ${Python_EXECUTABLE} has no jaxlib")
  endif()
  # Not sources of the module, which nanobind optimizes for size.
  target_sources(core PRIVATE
    handlers/attention.cc handlers/call.cc handlers/experts.cc handlers/handlers.cc
    handlers/heads.cc handlers/program.cc)
  target_include_directories(core SYSTEM PUBLIC "${jaxlib_dir}/include")

  nanobind_add_module(_native NB_SUPPRESS_WARNINGS module.cc)
  target_link_libraries(_native PRIVATE core)
  set_target_properties(_native PROPERTIES INSTALL_RPATH "${onednn_run_path}")
  install(TARGETS _native LIBRARY DESTINATION jaxint8/_runtime)
  if(onednn_bundled)
    install(FILES ${onednn_licences} DESTINATION jaxint8/licences/onednn)
    if(JAXINT8_FOR_AUDITWHEEL)
      install(FILES /usr/share/doc/libgomp1/copyright DESTINATION jaxint8/licences/libgomp OPTIONAL)
    else()
      install(FILES ${onednn_bundled} DESTINATION jaxint8/_runtime)
    endif()
  endif()
endif()
