# Cross-compiles for 64-bit Windows with Debian's MinGW-w64, and runs the results under Wine.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_C_COMPILER x86_64-w64-mingw32-gcc-posix)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)

# xxHash and doctest are only headers, so the host's serve. The rest of its folder must stay unseen.
set(TILEQ_HOST_HEADERS ${CMAKE_BINARY_DIR}/host-headers)
file(MAKE_DIRECTORY ${TILEQ_HOST_HEADERS})
foreach(name xxhash.h doctest)
  file(CREATE_LINK /usr/include/${name} ${TILEQ_HOST_HEADERS}/${name} SYMBOLIC)
endforeach()
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${TILEQ_HOST_HEADERS})
