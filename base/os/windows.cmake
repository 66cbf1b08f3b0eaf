# What a build for Windows needs, and what it must refuse.
if(NOT MINGW OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR "tileq: on Windows, build with 64-bit MinGW-w64. MSVC can use the DLL that it makes")
endif()
if(TILEQ_BUILD_TOOLS)
  message(FATAL_ERROR "tileq: only libtileq builds for Windows; pass -DTILEQ_BUILD_TOOLS=OFF")
endif()

# GCC aligns the stack to only 16 bytes here, yet spills wider vectors with moves that need 32 or
# 64. So the assembler has to encode those as unaligned moves.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  include(CheckCXXCompilerFlag)
  set(unaligned_moves -Wa,-muse-unaligned-vector-move)
  check_cxx_compiler_flag(${unaligned_moves} TILEQ_HAS_UNALIGNED_MOVES)
  if(NOT TILEQ_HAS_UNALIGNED_MOVES)
    message(FATAL_ERROR "tileq: this assembler lacks ${unaligned_moves}, without which GCC's AVX code "
                        "crashes on Windows; use binutils 2.38 or later")
  endif()
  # The code would then be assembled at the link, perhaps without that option.
  if(CMAKE_INTERPROCEDURAL_OPTIMIZATION OR CMAKE_CXX_FLAGS MATCHES "-flto")
    message(FATAL_ERROR "tileq: link-time optimization could undo the fix for GCC's AVX code on Windows")
  endif()
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:${unaligned_moves}>)
endif()
# The kernels' files have more sections than a plain object can hold, if unoptimized.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wa,-mbig-obj>)

# nvcc needs MSVC there.
set(TILEQ_CUDA OFF)

# So that the target needs no DLL but Windows's own. FindOpenMP would otherwise choose libgomp's.
list(PREPEND CMAKE_FIND_LIBRARY_SUFFIXES .a)
function(link_runtimes_statically target)
  target_link_options(${target} PRIVATE -static)
endfunction()
