#include "exporter/mapping/similarity/token_index.h"

bool bm_token_index_add(struct bm_token_index *index, enum bm_side side, uint32_t item,
			const bm_tokens *tokens, struct bm_token_set set)
{
	for (uint32_t i = set.first; i < set.first + set.count; i++) {
		uint32_t token = tokens->items[i], kind = token & BM_TOKEN_KIND_MASK;

		if (kind == BM_TOKEN_SHAPE || kind == BM_TOKEN_TERMINATOR || kind == BM_TOKEN_NEIGHBOR)
			continue;

		uint64_t position = bm_hash_map_get(&index->positions, token);

		if (!position && side == BM_TARGET)
			continue;
		if (!position &&
		    !(bm_vec_push(&index->entries, (struct bm_token_entry){}) &&
		      bm_hash_map_put(&index->positions, token, position = index->entries.count)))
			return false;

		struct bm_token_entry *entry = &index->entries.items[position - 1];

		if (entry->counts[side] < BM_RARE_COUNT_MAX)
			entry->items[side][entry->counts[side]] = item;
		entry->counts[side]++;
	}
	return true;
}

static bool propose_pairs(struct bm_token_index *index, const struct bm_token_entry *entry, bool is_unique,
			  bm_pair_visitor *visit, void *context)
{
	for (uint32_t p = 0; p < entry->counts[BM_PROFILED]; p++) {
		for (uint32_t t = 0; t < entry->counts[BM_TARGET]; t++) {
			uint32_t profiled = entry->items[BM_PROFILED][p], target = entry->items[BM_TARGET][t];
			uint64_t key = (uint64_t)profiled << 32 | target;

			if (!bm_hash_map_get(&index->proposed, key) &&
			    !(bm_hash_map_put(&index->proposed, key, 1) &&
			      visit(context, profiled, target, is_unique)))
				return false;
		}
	}
	return true;
}

bool bm_token_index_propose(struct bm_token_index *index, uint32_t count_max, bm_pair_visitor *visit,
			    void *context)
{
	bool ok = true;

	for (int is_unique = 1; is_unique >= 0; is_unique--) {
		bm_vec_each(entry, &index->entries) {
			uint32_t count = MAX(entry->counts[BM_PROFILED], entry->counts[BM_TARGET]);

			if ((count == 1) == is_unique && count <= count_max)
				ok = ok && propose_pairs(index, entry, is_unique, visit, context);
		}
	}
	index->entries.count = 0;
	bm_hash_map_free(&index->positions);
	bm_hash_map_free(&index->proposed);
	return ok;
}

void bm_token_index_free(struct bm_token_index *index)
{
	bm_vec_free(&index->entries);
	bm_hash_map_free(&index->positions);
	bm_hash_map_free(&index->proposed);
}
