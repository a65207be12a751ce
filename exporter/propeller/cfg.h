/* cfg.h: the weighted control-flow graphs of a binary's functions, and the calls between them. */
#pragma once
#include "exporter/propeller/block_counts.h"

/* The graphs are those of a build without path cloning. Of the blocks of a function that have one ID, the
 * first represents them all, and the others have no edges and no frequency. */
struct bm_cfg {
	struct bm_rows jumps;  /* edge between blocks of one function, fall-throughs included; sorted */
	struct bm_rows calls;  /* edge between functions; sorted */
	uint64_t *frequencies; /* by block; nonzero for a hot block */
	bool *is_clone;	       /* by block, in sampled functions: an earlier block has the same ID */
};

/* Builds the graphs of counts. On failure cfg is zeroed. */
int bm_cfg_build(const struct bm_bb_counts *counts, unsigned threads, struct bm_cfg *cfg,
		 struct bm_error *err);
/* Frees cfg. Accepts a zeroed struct. */
void bm_cfg_free(struct bm_cfg *cfg);
