# What cmake --install and CPack deliver. Nothing in it names its own prefix, so it can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS tileq tileq_static EXPORT tileq INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/tileq.h TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs TYPE DOC)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/tileq)
install(EXPORT tileq NAMESPACE tileq:: FILE tileq-config.cmake DESTINATION ${package})
write_basic_package_version_file(tileq-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tileq-config-version.cmake DESTINATION ${package})

file(RELATIVE_PATH pc_to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN static_needs " -l" pc_static_needs)
configure_file(tileq.pc.in tileq.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tileq.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "The tileq project")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_SOURCE_GENERATOR "")
include(CPack)
