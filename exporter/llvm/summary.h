/* summary.h: the distribution of a profile's counts, from which LLVM derives what is hot and cold. */
#pragma once
#include "common/profile/rows.h"

constexpr size_t BM_SUMMARY_CUTOFF_COUNT = 16;

struct bm_llvm_summary {
	uint64_t total, max_count, record_count;
	/* The record_count highest counts, which are at least min_count, make up cutoff millionths of total.
	 */
	struct bm_summary_entry {
		uint64_t cutoff, min_count, record_count;
	} entries[BM_SUMMARY_CUTOFF_COUNT];
};

/* Returns the summary of the count fields of rows, which it overwrites. */
struct bm_llvm_summary bm_summary_compute(struct bm_rows *rows, unsigned threads);
/* Returns min_count of the first entry whose cutoff is at least cutoff, or else of the last. */
uint64_t bm_summary_get_min_count(const struct bm_llvm_summary *summary, uint64_t cutoff);
