# What is installed, by `cmake --install`, pip and CPack alike.

set(bin bin)
set(share share)
if(SKBUILD)
  set(bin ${SKBUILD_SCRIPTS_DIR})
  set(share ${SKBUILD_DATA_DIR}/share)
endif()
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)

install(TARGETS gpulaunch RUNTIME DESTINATION ${bin})
install(FILES LICENSE NOTICE DESTINATION ${share}/doc/gpulaunch)
install(DIRECTORY licenses DESTINATION ${share}/doc/gpulaunch)

if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  message(WARNING "No man page or completion: they need CMAKE_CROSSCOMPILING_EMULATOR")
else()
  add_executable(manual packaging/manual.c)
  target_link_libraries(manual PRIVATE launcher)
  set(manual ${PROJECT_SOURCE_DIR}/docs/gpulaunch.1.in)
  add_custom_command(OUTPUT gpulaunch.1 gpulaunch.bash _gpulaunch VERBATIM
    DEPENDS manual gpulaunch ${manual}
    COMMAND manual man < ${manual} > gpulaunch.1
    COMMAND gpulaunch --print-completion bash > gpulaunch.bash
    COMMAND gpulaunch --print-completion zsh > _gpulaunch)
  add_custom_target(pages ALL DEPENDS gpulaunch.1 gpulaunch.bash _gpulaunch)

  # OPTIONAL, for those who build the target gpulaunch alone.
  set(built ${PROJECT_BINARY_DIR})
  install(FILES ${built}/gpulaunch.1 DESTINATION ${share}/man/man1 OPTIONAL)
  install(FILES ${built}/gpulaunch.bash DESTINATION ${share}/bash-completion/completions
    RENAME gpulaunch OPTIONAL)
  install(FILES ${built}/_gpulaunch DESTINATION ${share}/zsh/site-functions COMPONENT zsh OPTIONAL)
  install(FILES ${built}/_gpulaunch DESTINATION share/zsh/vendor-completions
    COMPONENT debian EXCLUDE_FROM_ALL)
endif()
install(FILES NOTICE DESTINATION share/doc/gpulaunch RENAME copyright
  COMPONENT debian EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/cpack.cmake)
set(CPACK_PACKAGE_FILE_NAME gpulaunch-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "torchrun replacement that checks NCCL and leaves nothing behind")
set(CPACK_PACKAGE_CONTACT "gpulaunch" CACHE STRING "The .deb's Maintainer field")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
if(NOT CPACK_DEBIAN_PACKAGE_DEPENDS)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
endif()
include(CPack)
