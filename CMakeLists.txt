# Builds the attention kernel as one library, loaded by ctypes and by llama.cpp.
cmake_minimum_required(VERSION 3.20)
project(eke LANGUAGES C)

find_package(Threads REQUIRED)

add_library(eke_attention MODULE
    csrc/attention.c csrc/limits.c csrc/mask.c csrc/partition.c csrc/scalar.c csrc/threads.c
    csrc/types.c csrc/isa/choose.c
    csrc/ggml/backend.c csrc/ggml/check.c csrc/ggml/host.c csrc/ggml/node.c csrc/ggml/threads.c)
set_target_properties(eke_attention PROPERTIES
    PREFIX "" C_STANDARD 11 C_STANDARD_REQUIRED ON C_VISIBILITY_PRESET hidden
    MSVC_RUNTIME_LIBRARY MultiThreaded)
target_link_libraries(eke_attention PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(MSVC)
    target_compile_definitions(eke_attention PRIVATE _CRT_SECURE_NO_WARNINGS)
    set(FLAGS_avx /arch:AVX)
    set(FLAGS_avx2 /arch:AVX2)
    set(FLAGS_avx512 /arch:AVX512)
else()
    # Scratch memory holds floats and integers in turn.
    target_compile_options(eke_attention PRIVATE -Wall -Wextra -fno-strict-aliasing)
    target_link_libraries(eke_attention PRIVATE m)
    set(FLAGS_sse4 -msse4.1)
    set(FLAGS_avx -mavx -mf16c)
    set(FLAGS_avx2 -mavx2 -mfma -mf16c)
    set(FLAGS_avx512 ${FLAGS_avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()
if(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # GCC spills wide vectors with aligned moves to Windows' 16-byte-aligned stack.
    target_compile_options(eke_attention PRIVATE -Wa,-muse-unaligned-vector-move)
endif()

include(CheckCSourceCompiles)
function(check_target result condition)
    check_c_source_compiles("#if !(${condition})\n#error\n#endif\nint main(void) { return 0; }" ${result})
endfunction()
check_target(TARGET_IS_X86 "defined(__x86_64__) || defined(_M_X64)")
check_target(TARGET_IS_ARM "defined(__aarch64__) || defined(_M_ARM64)")

# Only these files get the wider instructions; csrc/isa/choose.c decides at run time which to call.
if(TARGET_IS_X86)
    foreach(isa sse4 avx avx2 avx512)
        target_sources(eke_attention PRIVATE csrc/isa/${isa}.c)
        set_source_files_properties(csrc/isa/${isa}.c PROPERTIES COMPILE_OPTIONS "${FLAGS_${isa}}")
    endforeach()
    target_compile_definitions(eke_attention PRIVATE EKE_X86)
elseif(TARGET_IS_ARM)
    target_sources(eke_attention PRIVATE csrc/isa/neon.c)
    target_compile_definitions(eke_attention PRIVATE EKE_ARM)
endif()

install(TARGETS eke_attention LIBRARY DESTINATION eke/attention)
