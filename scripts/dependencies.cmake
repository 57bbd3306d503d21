# Makes the targets dep::uv, dep::jansson and dep::nettle: the system's, or else pinned ones.
include(${PROJECT_SOURCE_DIR}/packaging/pinned.cmake)

# Makes the target dep::NAME, if the system has that library and its header.
function(find_system_library name header)
  find_path(${name}_INCLUDE_DIR ${header})
  if(GPULAUNCH_STATIC)
    set(archives lib${name}.a lib${name}_a.a)
  endif()
  find_library(${name}_LIBRARY NAMES ${archives} ${name})
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    message(STATUS "Using ${${name}_LIBRARY}")
    add_library(dep::${name} UNKNOWN IMPORTED GLOBAL)
    set_target_properties(dep::${name} PROPERTIES
      IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR}
      INTERFACE_LINK_LIBRARIES "Threads::Threads;${CMAKE_DL_LIBS};rt;m")
  endif()
endfunction()

function(need_library name header)
  if(NOT GPULAUNCH_PINNED)
    find_system_library(${name} ${header})
  endif()
  if(NOT TARGET dep::${name})
    message(STATUS "Building lib${name} from its pinned source")
    add_pinned_library(${name})
  endif()
endfunction()

need_library(uv uv.h)
need_library(jansson jansson.h)
need_library(nettle nettle/hmac.h)
