/* provisional_walks.h: merges a provisional walk and the captured walk that may follow it (bpf/capture.h)
 * into exactly one BM_RECORD_WALK. A zeroed table is empty. */
#pragma once
#include "bpf/sampler.h"
#include "bpf/walk/machine/path.h"
#include "common/perf_record_builder.h"
#include "common/vec.h"

struct bm_provisional_walks {
	BM_VEC(struct bm_walk_record) records; /* at most one for each thread */
	uint64_t added_count, charged_count;   /* of provisional walks, each of which woke a preemptor */
	uint64_t discarded_nanoseconds;	       /* cost of expired captured walks, not yet charged */
};

/* Buffers record if it is a provisional walk, merges it with its provisional walk if it is a captured walk,
 * and otherwise passes it to sink. Returns the result of sink, or -ENOMEM. */
[[nodiscard]] int bm_provisional_filter_record(struct bm_provisional_walks *walks,
					       const struct perf_event_header *record, bm_record_fn *sink,
					       void *context, struct bm_error *err);
/* Passes the buffered walks with a time before cutoff to sink, unmerged. Returns 0 or the error of sink. */
[[nodiscard]] int bm_provisional_expire_walks(struct bm_provisional_walks *walks, uint64_t cutoff,
					      bm_record_fn *sink, void *context, struct bm_error *err);
/* Returns the time of the oldest buffered walk, or UINT64_MAX if there is none. */
uint64_t bm_provisional_get_oldest_time(const struct bm_provisional_walks *walks);
/* Returns the nanoseconds spent since the last call that no record accounts for: wakeup_cost for each
 * provisional walk, plus discarded_nanoseconds. */
uint64_t bm_provisional_consume_cost(struct bm_provisional_walks *walks, uint64_t wakeup_cost);
/* Frees the buffered walks. */
void bm_provisional_free(struct bm_provisional_walks *walks);
