/* Which instruction set runs, and how fast it can go. */
#include <stdatomic.h>
#include <time.h>

#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

const Isa *isa = &isa_portable;
Streaming streaming = {.lead = 4096};

static const Isa *supported(int index) {
    const Isa *found[5];
    int count = 0;
#if defined(__x86_64__)
    unsigned a, b, c, d;
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) &&
               (c & bit_F16C);
    int avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) found[count++] = &isa_avx512;
#ifdef HAVE_AVXVNNI
    if (avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) found[count++] = &isa_avxvnni;
#endif
    if (avx512) found[count++] = &isa_avx512bw;
    if (avx2) found[count++] = &isa_avx2;
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &isa_neon;
#endif
    found[count++] = &isa_portable;
    return index < count ? found[index] : NULL;
}

const char *isa_supported(int index) { return supported(index) ? supported(index)->name : NULL; }
const char *isa_name(void) { return isa->name; }

/* Measured on Skylake, Zen 3 and Zen 5. Zen 5's long lead costs Zen 3 a tenth of its decoding speed. */
static void choose_streaming(void) {
#if defined(__x86_64__)
    enum { ZEN_5_FAMILY = 0x1a };
    unsigned a = 0, b, c, d;
    __get_cpuid(1, &a, &b, &c, &d);
    const int family = (a >> 8 & 0xf) + (a >> 20 & 0xff);
    if (__builtin_cpu_is("intel")) streaming = (Streaming){.lead = 4096, .strand_lead = 1024};
    if (__builtin_cpu_is("amd") && family < ZEN_5_FAMILY) streaming = (Streaming){.lead = 1024, .strand_lead = 512};
#endif
}

void isa_select(int index) {
    isa = supported(index);
    choose_streaming();
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void spin_task(const void *done, int begin, int end, int thread) {
    atomic_fetch_add((_Atomic int64_t *)done, isa->spin_dots((end - begin) * 1024));
}

double isa_peak(Pool *pool, int rounds) {
    _Atomic int64_t done = 0;
    double began = seconds();
    pool_run(pool, spin_task, (const void *)&done, rounds * pool_threads(pool), 1);
    return done / (seconds() - began);
}

enum { READ_UNIT = 1 << 18 };

static void read_task(const void *memory, int begin, int end, int thread) {
    isa->read_memory((const uint8_t *)memory + (ptrdiff_t)begin * READ_UNIT, (ptrdiff_t)(end - begin) * READ_UNIT);
}

double isa_bandwidth(Pool *pool, const uint8_t *memory, ptrdiff_t size) {
    double began = seconds();
    pool_run(pool, read_task, memory, size / READ_UNIT, 1);
    return size / READ_UNIT * READ_UNIT / (seconds() - began);
}
