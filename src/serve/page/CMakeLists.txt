# Builds the page's files into the library shardlm_page, as string literals.

set(type.html "text/html")
set(type.css "text/css")
set(type.js "text/javascript")
set(type.svg "image/svg+xml")

file(GLOB files CONFIGURE_DEPENDS *.html *.css *.js *.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})

include(markdown-it.cmake)

set(entries "")
foreach(file IN LISTS files ITEMS ${CMAKE_CURRENT_BINARY_DIR}/markdown-it.js)
  cmake_path(GET file FILENAME name)
  cmake_path(GET file EXTENSION LAST_ONLY extension)
  file(READ ${file} body)
  string(APPEND entries
    "File{\"/${name}\", {\"${type${extension}}; charset=utf-8\", R\"page_file(${body})page_file\"}},\n")
endforeach()
file(CONFIGURE OUTPUT page_files.inc CONTENT "@entries@" @ONLY)

shardlm_layer(page)
target_include_directories(shardlm_page PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
