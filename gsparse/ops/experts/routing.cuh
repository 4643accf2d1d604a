// ---- Each blockIdx.y serves one choice of an expert, whose matrix lies in a slot of the cache

struct Routing {
  const int* slots;  // for each choice; a negative one gives zeros
  u64 slot_bytes;
  u32 choices_per_input, padding;
};
