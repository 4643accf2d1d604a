// ---- The problem

struct Params {
{{ params.members("Params") }}
};

// Sets bits 15 and 31 for those of two entries of B that pass the threshold. Magnitudes are ordered as their bits are,
// with infinity and NaN last.
DEVICE u32 pass_mask(u32 pair, u32 limit) { return ((pair & 0x7fff7fff) + (0x7fff - limit) * 0x10001) & 0x80008000; }

// Returns two entries of B, with zero for each that does not pass the threshold.
DEVICE u32 apply_threshold(u32 pair, u32 limit) { return pair & prmt(pass_mask(pair, limit), 0, 0xbb99); }
