/* context_distribution.h: divides a binary's counts among calling contexts.
 *
 * The counts by context can cover only a part of a binary's counts: other hosts may record no stacks, and
 * inferred and mapped counts have none. They therefore serve as weights. */
#pragma once
#include "exporter/profile/context_counts.h"

/* The tables of contexts hold weights, as rows with the keys of a range, branch or sample followed by the
 * context, sorted. Replaces them with the tables that context_counts.h specifies. A range, call or sample
 * without weights is divided like its function's other counts. samples are the IP samples of the binary, and
 * counts its other counts. Returns false if allocation fails. */
[[nodiscard]] bool bm_contexts_distribute(struct bm_call_contexts *contexts,
					  const struct bm_branch_counts *counts,
					  const struct bm_rows *samples, unsigned threads);
