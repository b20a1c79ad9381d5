# Builds _C.so: the AscendC kernels and their torch binding. setup.py sets these variables:
#   CMAKE_ASC_ARCHITECTURES   dav-2201 (A2, A3) or dav-3510 (950)
#   TORCH_PACKAGE_DIR         the installed torch/ directory
#   TORCH_NPU_PACKAGE_DIR     the installed torch_npu/ directory
cmake_minimum_required(VERSION 3.18)

foreach(variable CMAKE_ASC_ARCHITECTURES TORCH_PACKAGE_DIR TORCH_NPU_PACKAGE_DIR)
  if(NOT ${variable})
    message(FATAL_ERROR "${variable} is not set. Build with: pip install --no-build-isolation .")
  endif()
endforeach()
set(cann_dir "$ENV{ASCEND_HOME_PATH}")

find_package(ASC REQUIRED HINTS "${cann_dir}/lib64/cmake")
project(vllm_ascend_sfa LANGUAGES ASC CXX)

# CANN's compiler is a clang. It has to use the C++ library of the GCC that compiles the binding.
execute_process(
  COMMAND "${CMAKE_CXX_COMPILER}" -print-libgcc-file-name
  OUTPUT_VARIABLE libgcc OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(libgcc "${libgcc}" REALPATH)
if(libgcc MATCHES "^(.+)/lib(64)?/gcc/")
  set(gcc_toolchain "--gcc-toolchain=${CMAKE_MATCH_1}")
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc_ascendc/*.asc)
add_library(kernels OBJECT ${kernel_sources})
target_compile_options(kernels PRIVATE ${gcc_toolchain})

# find_package(Torch) is avoided because PyPI's torch makes it search for a CUDA toolkit.
add_library(binding OBJECT csrc_ascendc/torch_binding.cpp)
target_compile_features(binding PRIVATE cxx_std_20)
# find_package(ASC) empties CMAKE_CXX_FLAGS_RELEASE.
target_compile_options(binding PRIVATE -O2 -DNDEBUG)
target_include_directories(binding SYSTEM PRIVATE
  "${TORCH_PACKAGE_DIR}/include"
  "${TORCH_PACKAGE_DIR}/include/torch/csrc/api/include"
  "${TORCH_NPU_PACKAGE_DIR}/include"
  "${TORCH_NPU_PACKAGE_DIR}/include/third_party/acl/inc")
set_target_properties(kernels binding PROPERTIES POSITION_INDEPENDENT_CODE ON)

# CANN's compiler does the link, because it adds the runtime that registers and launches kernels.
add_library(_C SHARED $<TARGET_OBJECTS:kernels> $<TARGET_OBJECTS:binding>)
set_target_properties(_C PROPERTIES PREFIX "" LINKER_LANGUAGE ASC)
# CANN's link rule ignores CMake's RPATH properties.
target_link_options(_C PRIVATE ${gcc_toolchain}
  "-Wl,-rpath,${TORCH_PACKAGE_DIR}/lib:${TORCH_NPU_PACKAGE_DIR}/lib")
target_link_directories(_C PRIVATE
  "${TORCH_PACKAGE_DIR}/lib" "${TORCH_NPU_PACKAGE_DIR}/lib" "${cann_dir}/lib64")
target_link_libraries(_C PRIVATE c10 torch_cpu torch_npu ascendcl)
