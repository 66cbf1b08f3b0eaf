# The contents of a wheel. They are installed only when this component is asked for.
if(NOT DEFINED SKBUILD_SCRIPTS_DIR)
  set(SKBUILD_SCRIPTS_DIR bin)
endif()
set(only_on_request COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY tileq DESTINATION . ${only_on_request} PATTERN __pycache__ EXCLUDE)
install(PROGRAMS $<TARGET_FILE:tileq-models> DESTINATION tileq RENAME libtileq.so ${only_on_request})
install(TARGETS tileq_command DESTINATION ${SKBUILD_SCRIPTS_DIR} ${only_on_request})
