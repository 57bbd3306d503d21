# Finds a library and its header as the target dep::NAME, or says which package brings it.
function(find_dependency_library name header debian conda)
  find_path(${name}_INCLUDE_DIR ${header})
  if(GPULAUNCH_STATIC)
    set(archives lib${name}.a lib${name}_a.a)
  endif()
  find_library(${name}_LIBRARY NAMES ${archives} ${name})
  if(NOT ${name}_INCLUDE_DIR OR NOT ${name}_LIBRARY)
    message(FATAL_ERROR "${header} or its library was not found. Install ${debian} (Debian, "
      "Ubuntu) or ${conda} (conda-forge; then add -DCMAKE_PREFIX_PATH=$CONDA_PREFIX).")
  endif()
  add_library(dep::${name} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(dep::${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR}
    INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS};rt;m")
endfunction()

find_dependency_library(uv uv.h libuv1-dev libuv)
find_dependency_library(jansson jansson.h libjansson-dev jansson)
find_dependency_library(nettle nettle/hmac.h nettle-dev nettle)
