# Builds the attention kernel as one library, loaded by ctypes and by llama.cpp.
cmake_minimum_required(VERSION 3.20)
project(eke LANGUAGES C)

find_package(Threads REQUIRED)

add_library(eke_attention MODULE
    csrc/attention.c csrc/isa.c csrc/partition.c csrc/scalar.c csrc/threads.c
    csrc/ggml/backend.c csrc/ggml/host.c csrc/ggml/node.c csrc/ggml/threads.c)
set_target_properties(eke_attention PROPERTIES
    PREFIX "" C_STANDARD 11 C_STANDARD_REQUIRED ON C_VISIBILITY_PRESET hidden)
target_link_libraries(eke_attention PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(MSVC)
    target_compile_definitions(eke_attention PRIVATE _CRT_SECURE_NO_WARNINGS)
    set(AVX2_FLAGS /arch:AVX2)
else()
    target_compile_options(eke_attention PRIVATE -Wall -Wextra)
    target_link_libraries(eke_attention PRIVATE m)
    set(AVX2_FLAGS -mavx2 -mfma -mf16c)
endif()
if(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # GCC spills 32-byte vectors with aligned moves to Windows' 16-byte-aligned stack.
    list(APPEND AVX2_FLAGS -Wa,-muse-unaligned-vector-move)
endif()

# Only this one file gets the wider instructions; csrc/isa.c decides at run time whether to call it.
include(CheckCSourceCompiles)
check_c_source_compiles("
#if !defined(__x86_64__) && !defined(_M_X64)
#error
#endif
int main(void) { return 0; }" TARGET_IS_X86_64)
if(TARGET_IS_X86_64)
    target_sources(eke_attention PRIVATE csrc/vector/avx2.c)
    set_source_files_properties(csrc/vector/avx2.c PROPERTIES COMPILE_OPTIONS "${AVX2_FLAGS}")
    target_compile_definitions(eke_attention PRIVATE EKE_HAVE_AVX2)
endif()

install(TARGETS eke_attention LIBRARY DESTINATION eke/attention)
