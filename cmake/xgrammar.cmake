# XGrammar's own project also builds its Python binding, so only its library's sources are taken.
set(xgrammar_dir ${CMAKE_CURRENT_SOURCE_DIR}/vendor/xgrammar)
file(GLOB xgrammar_sources ${xgrammar_dir}/cpp/*.cc ${xgrammar_dir}/cpp/support/*.cc ${xgrammar_dir}/cpp/converter_ext/*.cc)
add_library(xgrammar STATIC ${xgrammar_sources})
target_include_directories(xgrammar SYSTEM PUBLIC ${xgrammar_dir}/include ${xgrammar_dir}/3rdparty/dlpack/include
                                           PRIVATE ${xgrammar_dir}/cpp ${xgrammar_dir}/3rdparty/picojson)
# native/matcher.cpp has the functions that XGRAMMAR_LOG_CUSTOMIZE asks for.
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
if(MSVC)
  target_compile_options(xgrammar PRIVATE /w /bigobj /utf-8)
else()
  target_compile_options(xgrammar PRIVATE -w -ffunction-sections)
endif()
