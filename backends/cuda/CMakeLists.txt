set(kernels kernels/direct.cpp kernels/folded.cpp kernels/gemv.cpp kernels/halves.cpp kernels/table.cpp)

if(TILEQ_HAS_CUDA)
  foreach(source ${kernels})
    configure_file(hardware/kernels.cu.in ${source}.cu)
    list(APPEND for_nvcc ${CMAKE_CURRENT_BINARY_DIR}/${source}.cu)
  endforeach()
  add_library(tileq_cuda_kernels OBJECT ${for_nvcc})
  target_include_directories(tileq_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})
  # 1675 is a pragma that is meant for GCC.
  target_compile_options(tileq_cuda_kernels PRIVATE
    --expt-relaxed-constexpr --fmad=false -diag-suppress=1675 -Xfatbin=-compress-all
    ${TILEQ_CUDA_TARGETS}
    $<$<BOOL:${TILEQ_WERROR}>:-Werror=all-warnings>
    "$<$<BOOL:${TILEQ_FAIL_ON_SPILLS}>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror>")
  target_sources(tileq_backends PRIVATE hardware/device.cpp $<TARGET_OBJECTS:tileq_cuda_kernels>)
  # The static runtime looks for the driver only when it is first called.
  target_link_libraries(tileq_backends PRIVATE CUDA::cudart_static)
else()
  target_sources(tileq_backends PRIVATE hardware/absent.cpp)
endif()

# The same kernels again, for the host. It is no part of the library.
if(TILEQ_BUILD_TOOLS)
  set(Boost_USE_STATIC_LIBS ON)
  find_package(Boost 1.70 CONFIG REQUIRED COMPONENTS context)
  add_library(tileq_cuda_emulator STATIC ${kernels}
    emulator/device.cpp emulator/fiber.cpp emulator/machine.cpp emulator/memory.cpp
    emulator/thread_primitives.cpp emulator/warp_primitives.cpp)
  target_link_libraries(tileq_cuda_emulator PUBLIC tileq_backends PRIVATE Boost::context)
  # The emulator checks their every access itself.
  set_source_files_properties(${kernels} PROPERTIES
    COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2>;-fno-sanitize=all")
endif()
