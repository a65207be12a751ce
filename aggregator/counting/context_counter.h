/* context_counter.h: one worker's counts by calling context, from samples with call chains. */
#pragma once
#include "aggregator/address_space/snapshot.h"
#include "aggregator/perf/event_table.h"

struct bm_context_counter;

/* Returns a counter that adds rows to writers, which has a writer for each table and must outlive it; NULL if
 * allocation fails. */
[[nodiscard]] struct bm_context_counter *bm_context_counter_open(struct bm_table_writer *const *writers);
/* Passes the buffered rows of counter, which may be NULL, to its writers, and frees it. */
void bm_context_counter_close(struct bm_context_counter *counter);

/* Counts the ranges, calls and IP of sample by context. Its call chain is the stack after its newest branch.
 * Its IP precedes its branches if is_walk, and otherwise follows them. record_number is its position in the
 * stream. */
void bm_context_counter_add(struct bm_context_counter *counter, const struct bm_perf_sample *sample,
			    const struct bm_space_snapshot *snapshot, bool is_walk, uint64_t record_number);
