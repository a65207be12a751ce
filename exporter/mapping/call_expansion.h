/* call_expansion.h: makes up for different inlining, by expanding in each graph the calls that the other
 * lacks. */
#pragma once
#include "exporter/mapping/node_matcher.h"

constexpr uint32_t BM_EXPANSION_DEPTH_MAX = 3;

/* Expands the unmatched calls to each function that one build calls more often than the other, and the
 * indirect calls of the target that are promoted in the profiled build. Sets *has_expanded to whether there
 * were any. Returns false if out of memory. */
[[nodiscard]] bool bm_calls_expand(struct bm_node_matcher *matcher, bool *has_expanded);
/* Undoes the expansion of each profiled call that found its match later, as in a callee that the target has
 * split off. No matching may follow. */
void bm_calls_collapse(struct bm_node_matcher *matcher);
