/* copy_matching.h: unrolling, peeling and tail duplication copy nodes. This matches the copies in a profiled
 * function with one node of the target, in which their counts add up. */
#pragma once
#include "exporter/mapping/node_matcher.h"

/* Matches the unmatched profiled nodes that ran, also with nodes that have a match. The match of a target
 * node is then its hottest copy. No one-to-one matching may follow. Returns false if out of memory. */
[[nodiscard]] bool bm_copies_match(struct bm_node_matcher *matcher);
