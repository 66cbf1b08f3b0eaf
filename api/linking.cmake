# The steps of linking that differ between systems.

# What a program needs beside the static library.
if(WIN32)
  set(static_needs stdc++ ${OpenMP_CXX_LIB_NAMES})
elseif(APPLE)
  set(static_needs c++ ${OpenMP_CXX_LIB_NAMES})
else()
  set(static_needs stdc++ m ${OpenMP_CXX_LIB_NAMES} ${CMAKE_DL_LIBS} rt)
endif()

function(export_only_c_api target)
  if(WIN32)
    # A list of the header's functions, from which MSVC's `lib` can also make an import library.
    set(header ${CMAKE_CURRENT_SOURCE_DIR}/include/tileq.h)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
    file(READ ${header} text)
    string(REGEX MATCHALL "\n[a-z][a-z0-9_* ]* tileq_[a-z0-9_]+\\(" names "${text}")
    list(TRANSFORM names REPLACE ".* (tileq_[a-z0-9_]+)\\($" "\\1")
    list(JOIN names "\n" names)
    set(exports ${PROJECT_BINARY_DIR}/lib/tileq.def)
    file(CONFIGURE OUTPUT ${exports} CONTENT "LIBRARY tileq.dll\nEXPORTS\n${names}\n")
    target_sources(${target} PRIVATE ${exports})
    set_target_properties(${target} PROPERTIES PREFIX "")
    link_runtimes_statically(${target})
  elseif(APPLE)
    target_link_options(${target} PRIVATE LINKER:-exported_symbol,_tileq_*)
  else()
    set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
    target_link_options(${target} PRIVATE LINKER:--version-script=${exports})
    set_target_properties(${target} PROPERTIES LINK_DEPENDS ${exports})
  endif()
endfunction()

function(add_whole_archive target)
  set(archives tileq_backends tileq_ggml tileq_quants tileq_base)
  # Only ELF's tools can hide symbols as below. Elsewhere, those in the namespace tileq stay global.
  if(WIN32 OR APPLE)
    list(TRANSFORM archives REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>")
    add_library(${target} STATIC $<TARGET_OBJECTS:tileq_api> ${archives})
    return()
  endif()

  # The archive holds one object, in which all but the C API is local. So nothing in it can clash
  # with the host's symbols, and the CUDA runtime comes along.
  if(TILEQ_HAS_CUDA)
    list(APPEND archives CUDA::cudart_static)
  endif()
  list(TRANSFORM archives REPLACE "(.+)" "$<TARGET_FILE:\\1>")
  add_custom_command(OUTPUT tileq.o
    COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o tileq.o $<TARGET_OBJECTS:tileq_api> ${archives}
    COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=tileq_* tileq.o
    DEPENDS tileq_api $<TARGET_OBJECTS:tileq_api> ${archives}
    COMMAND_EXPAND_LISTS VERBATIM)
  add_library(${target} STATIC ${CMAKE_CURRENT_BINARY_DIR}/tileq.o)
endfunction()
