/* pre_inliner.h: decides which calls the compiler should inline, from the counts of the whole program. */
#pragma once
#include "exporter/llvm/inline_sizes.h"

/* Visits the functions of tree top-down. Sets BM_SHOULD_INLINE on the nodes that it selects, and adds every
 * other node to its function's node without a caller. units has an element for each name, as in
 * inline_units.h. Returns false if out of memory. */
[[nodiscard]] bool bm_pre_inliner_run(struct bm_profile_tree *tree, const struct bm_inline_sizes *sizes,
				      const uint64_t *units, unsigned threads);
