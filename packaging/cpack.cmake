# Read by cpack for each kind of package. Debian keeps completions and notices in its own places.
# -DCPACK_PACKAGE_CONTACT sets the maintainer of the .deb.
if(CPACK_GENERATOR STREQUAL DEB)
  list(GET CPACK_INSTALL_CMAKE_PROJECTS 0 built)
  set(CPACK_INSTALL_CMAKE_PROJECTS "${built};gpulaunch;main;/" "${built};gpulaunch;debian;/")
endif()
