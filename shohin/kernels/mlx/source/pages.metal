// Reading four channels of a key and of its value from a page, laid out as pool.py describes.

inline float4 read_halves(const device half* numbers) { return float4(*(const device half4*)numbers); }

inline float4 read_codes(const device uint16_t* words, uint bits) {
    const uint packed = bits == 8 ? *(const device uint32_t*)words : uint(*words), top = (1u << bits) - 1u;
    return float4(
        float(packed & top),
        float((packed >> bits) & top),
        float((packed >> (2 * bits)) & top),
        float((packed >> (3 * bits)) & top));
}

// A page is its offset in units of 16 bytes, with its precision in the two low bits.
inline void read_page(
    const device uint16_t* pool,
    uint page,
    uint layer,
    uint layers,
    uint head,
    uint slot,
    uint channel,
    thread float4& key,
    thread float4& value) {
    const uint bits = 16u >> (page & 3u), row_words = HEAD_SIZE * bits / 16;
    const uint side_words = KV_HEADS * PAGE_TOKENS * row_words;
    const device uint16_t* start = pool + ulong(page & ~3u) * 8;
    const device uint16_t* words =
        start + 2 * layer * side_words + (head * PAGE_TOKENS + slot) * row_words + channel * bits / 16;
    if (bits == 16) {
        key = read_halves((const device half*)words);
        value = read_halves((const device half*)(words + side_words));
        return;
    }

    const uint group = bits == 8 ? 16u : 1u, groups = HEAD_SIZE / group;
    const device half* offsets = (const device half*)(start + 2 * layers * side_words) +
        (layer * KV_HEADS + head) * (HEAD_SIZE + groups + PAGE_TOKENS);
    const device half* scales = offsets + HEAD_SIZE;
    const float4 codes = read_codes(words, bits);
    for (uint i = 0; i < 4; i++) {
        key[i] = float(offsets[channel + i]) + float(scales[(channel + i) / group]) * codes[i];
    }
    value = (read_codes(words + side_words, bits) - float(1u << (bits - 1u))) * float(scales[groups + slot]);
}
