set(kernels kernels/direct.cpp kernels/folded.cpp kernels/gemv.cpp kernels/halves.cpp kernels/table.cpp)

function(add_for_nvcc target)
  cmake_parse_arguments(PARSE_ARGV 1 own "" "" "SOURCES;FLAGS")
  foreach(source ${own_SOURCES})
    configure_file(hardware/kernels.cu.in ${source}.cu)
    list(APPEND wrappers ${CMAKE_CURRENT_BINARY_DIR}/${source}.cu)
  endforeach()
  add_library(${target} OBJECT ${wrappers})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  # 1675 is a pragma that is meant for GCC.
  target_compile_options(${target} PRIVATE
    --expt-relaxed-constexpr --fmad=false -diag-suppress=1675 -Xfatbin=-compress-all ${own_FLAGS}
    $<$<BOOL:${TILEQ_WERROR}>:-Werror=all-warnings>
    "$<$<BOOL:${TILEQ_FAIL_ON_SPILLS}>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror>")
  target_sources(tileq_backends PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

if(TILEQ_HAS_CUDA)
  add_for_nvcc(tileq_cuda_kernels SOURCES ${kernels} FLAGS ${TILEQ_CUDA_TARGETS})
  # Whatever the other targets are, only sm_90 runs this.
  add_for_nvcc(tileq_cuda_wgmma SOURCES kernels/wgmma.cpp FLAGS -gencode=arch=compute_90a,code=sm_90a)
  set_target_properties(tileq_cuda_wgmma PROPERTIES CUDA_ARCHITECTURES OFF)
  target_sources(tileq_backends PRIVATE hardware/device.cpp)
  # The static runtime looks for the driver only when it is first called.
  target_link_libraries(tileq_backends PRIVATE CUDA::cudart_static)
else()
  target_sources(tileq_backends PRIVATE hardware/absent.cpp)
endif()

# The same kernels again, for the host. It is no part of the library.
if(TILEQ_BUILD_TOOLS)
  set(Boost_USE_STATIC_LIBS ON)
  find_package(Boost 1.70 CONFIG REQUIRED COMPONENTS context)
  list(APPEND kernels kernels/wgmma.cpp)
  add_library(tileq_cuda_emulator STATIC ${kernels})
  add_sources_in(tileq_cuda_emulator emulator)
  compile_by_folder(tileq_cuda_emulator)
  target_link_libraries(tileq_cuda_emulator PUBLIC tileq_backends PRIVATE Boost::context)
  # The emulator checks their every access itself.
  set_source_files_properties(${kernels} PROPERTIES
    COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2>;-fno-sanitize=all")
endif()
