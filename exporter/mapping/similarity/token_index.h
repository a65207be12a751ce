/* token_index.h: proposes pairs of functions, or of nodes, that share a rare token. */
#pragma once
#include "common/hash_map.h"
#include "exporter/mapping/similarity/candidate_queue.h"
#include "exporter/mapping/similarity/tokens.h"

/* A token is rare if at most this many items of each side have it. */
constexpr uint32_t BM_RARE_COUNT_MAX = 4;

/* A zeroed index is empty. */
struct bm_token_index {
	BM_VEC(struct bm_token_entry {
		uint32_t counts[BM_SIDE_COUNT];
		uint32_t items[BM_SIDE_COUNT][BM_RARE_COUNT_MAX];
	})
	entries;
	struct bm_hash_map positions; /* from a token to its entry */
	struct bm_hash_map proposed;  /* the set of pairs */
};

/* Adds item, whose tokens are set. All items of the profiled side must come first. Returns false if out of
 * memory. */
[[nodiscard]] bool bm_token_index_add(struct bm_token_index *index, enum bm_side side, uint32_t item,
				      const bm_tokens *tokens, struct bm_token_set set);

/* Receives a pair of items. is_unique means that no other item has one of their tokens. Returns false to
 * stop. */
typedef bool bm_pair_visitor(void *context, uint32_t profiled, uint32_t target, bool is_unique);

/* Calls visit once for each pair that shares a token that at most count_max items of each side have, and then
 * empties index. Returns false if out of memory or if visit does. */
[[nodiscard]] bool bm_token_index_propose(struct bm_token_index *index, uint32_t count_max,
					  bm_pair_visitor *visit, void *context);

/* Frees index and leaves it empty. */
void bm_token_index_free(struct bm_token_index *index);
