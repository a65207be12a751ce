/* context_trimming.h: bounds the number of calling contexts by merging cold ones into shorter ones. */
#pragma once
#include "common/profile/profile.h"

constexpr size_t BM_CONTEXTS_MAX = 1 << 18; /* in a stored profile */

/* tables are the sorted tables from BM_CONTEXTS on. If they have more than limit contexts, removes the
 * outermost steps of the coldest ones until at most limit remain. The sum of each range, branch and sample
 * over all contexts is unchanged. Uses at most threads threads. Returns false if allocation fails, after
 * which tables can only be freed. */
[[nodiscard]] bool bm_contexts_trim(struct bm_rows tables[BM_CONTEXT_TABLE_COUNT], size_t limit,
				    unsigned threads);
