# Defines allhands::allhands, which is the shared library, and allhands::static.

if(TARGET allhands::allhands)
  return()
endif()
get_filename_component(_allhands_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(allhands::allhands SHARED IMPORTED)
set_target_properties(allhands::allhands PROPERTIES
  IMPORTED_LOCATION "${_allhands_prefix}/lib/liballhands.so.0"
  IMPORTED_SONAME liballhands.so.0
  INTERFACE_INCLUDE_DIRECTORIES "${_allhands_prefix}/include")

add_library(allhands::static STATIC IMPORTED)
set_target_properties(allhands::static PROPERTIES
  IMPORTED_LOCATION "${_allhands_prefix}/lib/liballhands.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_allhands_prefix}/include"
  INTERFACE_LINK_LIBRARIES "util;rt;pthread;m;dl")

unset(_allhands_prefix)
