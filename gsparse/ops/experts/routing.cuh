// ---- Each blockIdx.y computes one token's choice of an expert, whose matrix lies in a slot of the cache

struct Routing {
{{ routed.members("Routing") }}
};
