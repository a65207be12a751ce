/* probe_counter.h: counts pseudo probes without calling contexts. */
#pragma once
#include "exporter/llvm/profile_tree.h"

/* Fills the empty tree with the inline trees of the functions in which a probe has a count. A probe's count
 * is the sum over its copies. Returns 0 or -ENOMEM. */
[[nodiscard]] int bm_probes_count(struct bm_profile_tree *tree, const struct bm_address_counts *counts,
				  unsigned threads, struct bm_error *err);
