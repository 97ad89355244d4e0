// Reading a run of 16 weights. Runs are numbered through the whole matrix, row after row.

inline float level_of(uint code, const device float* levels) {
    if (CODING == 0) return float(CODE_STEP * int(code) - CODE_ZERO);
    if (CODING == 1) return levels[code];
    // FP8's fields fit into a half's. E4M3's exponent then has a bias that is 8 too large.
    if (CODING == 2) return 256.0f * float(as_type<half>(ushort(((code & 128) << 8) | ((code & 127) << 7))));
    return float(as_type<half>(ushort(code << 8)));
}

template <typename Scale, typename Offset>
inline void read_run(
    const device uint32_t* low,
    const device uint32_t* high,
    const device Scale* scales,
    const device Offset* offsets,
    const device int8_t* sub_scales,
    const device int8_t* sub_offsets,
    const device float* levels,
    uint run,
    thread float4* weights) {
    float scale = float(scales[run / BLOCK_RUNS]);
    float offset = HAS_OFFSETS ? float(offsets[run / BLOCK_RUNS]) : 0.0f;
    if (HAS_GROUPS) {
        scale *= float(sub_scales[run / GROUP_RUNS]);
        if (HAS_OFFSETS) offset *= float(sub_offsets[run / GROUP_RUNS]);
    }

    const device uint32_t* words = low + ulong(run) * (LOW_BITS / 2);
    const uint tops = HIGH_BITS == 0 ? 0u : high[run * HIGH_BITS / 2] >> (run * HIGH_BITS % 2 * 16);
    _Pragma("clang loop unroll(full)")
    for (int i = 0; i < 16; i++) {
        uint code = (words[i * LOW_BITS / 32] >> (i * LOW_BITS % 32)) & ((1u << LOW_BITS) - 1u);
        code |= ((tops >> (i * HIGH_BITS)) & ((1u << HIGH_BITS) - 1u)) << LOW_BITS;
        weights[i / 4][i % 4] = scale * level_of(code, levels) + offset;
    }
}
