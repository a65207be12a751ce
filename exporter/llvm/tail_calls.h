/* tail_calls.h: restores the frames that tail calls remove from call stacks. */
#pragma once
#include "exporter/llvm/code_map.h"

/* The longest chain of tail calls that is restored. */
constexpr size_t BM_TAIL_CALL_DEPTH_MAX = 16;

/* How control gets from a call site to a function. */
struct bm_tail_call_path {
	bool is_known; /* If false, the sampled branches allow no path or several. */
	size_t length;
	uint64_t jumps[BM_TAIL_CALL_DEPTH_MAX]; /* the addresses of the tail calls, outermost first */
};

/* The sampled calls and tail calls, between functions as bm_code_get_function_key() identifies them. */
struct bm_tail_calls {
	const struct bm_disasm *disasm;
	struct bm_rows calls; /* key: address of the call, callee */
	struct bm_rows jumps; /* key: function, address of the jump or 0 in a PLT stub, callee */
	BM_VEC(struct bm_tail_call_path) paths;
	struct bm_hash_map path_positions; /* maps the hash of a query to 1 + its index in paths */
};

/* Initializes tail_calls from branches, which are in the view context_branch and start in decoded functions
 * of disasm. The caller frees tail_calls, also after a failure. Returns false if out of memory. */
[[nodiscard]] bool bm_tail_calls_init(struct bm_tail_calls *tail_calls, const struct bm_disasm *disasm,
				      const struct bm_rows *branches, unsigned threads);
/* Frees and zeroes tail_calls. Accepts a zeroed one. */
void bm_tail_calls_free(struct bm_tail_calls *tail_calls);

/* Returns the path from the call at call_site to the function that contains address, valid until the next
 * call; NULL if out of memory. */
const struct bm_tail_call_path *bm_tail_calls_find_path(struct bm_tail_calls *tail_calls, uint64_t call_site,
							uint64_t address);
