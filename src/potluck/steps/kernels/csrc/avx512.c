/* The AVX-512 path. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include "avx2.h"

static bool supported(void)
{
    return avx2_path.supported() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vbmi");
}

const Path avx512_path = {
    "avx512", ISA_AVX512, supported, avx2_horizontal, avx2_vertical, avx2_mirror, avx2_write, avx2_finish,
};
#endif
