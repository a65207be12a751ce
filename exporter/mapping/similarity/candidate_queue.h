/* candidate_queue.h: possible pairs of functions or of nodes, in the order of decreasing score. */
#pragma once
#include "common/vec.h"

/* Indexes arrays that have one item for each of the two builds. */
enum bm_side {
	BM_PROFILED,
	BM_TARGET,
	BM_SIDE_COUNT
};

/* The absent index of a function, node or edge. */
constexpr uint32_t BM_NO_INDEX = UINT32_MAX;

struct bm_candidate {
	float score;
	uint32_t indexes[BM_SIDE_COUNT];
};

/* A binary heap. Equal scores are ordered by their indexes, so the order is independent of that of insertion.
 */
typedef BM_VEC(struct bm_candidate) bm_candidate_queue;

/* Inserts candidate. Returns false if out of memory. */
[[nodiscard]] bool bm_candidates_push(bm_candidate_queue *queue, struct bm_candidate candidate);
/* Moves the best candidate to *best. Returns false if none has at least min_score. */
[[nodiscard]] bool bm_candidates_pop(bm_candidate_queue *queue, float min_score, struct bm_candidate *best);
