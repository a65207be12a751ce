#include "exporter/llvm/summary.h"

#include "common/vec.h"
#include "exporter/profile/counting.h"

constexpr uint64_t CUTOFF_SCALE = 1000000;
static const uint32_t cutoffs[BM_SUMMARY_CUTOFF_COUNT] = { 10000,  100000, 200000, 300000, 400000, 500000,
							   600000, 700000, 800000, 900000, 950000, 990000,
							   999000, 999900, 999990, 999999 };

struct bm_llvm_summary bm_summary_compute(struct bm_rows *rows, unsigned threads)
{
	struct bm_llvm_summary summary = { .record_count = rows->count };
	struct bm_summary_entry entry = {};
	uint64_t sum = 0;

	bm_vec_each(row, rows) {
		bm_add_count(&summary.total, row->count);
		summary.max_count = MAX(summary.max_count, row->count);
		*row = (struct bm_row){ .key = { row->count }, .count = 1 };
	}
	bm_rows_combine(rows, threads);
	for (size_t i = 0, remaining = rows->count; i < BM_SUMMARY_CUTOFF_COUNT; i++) {
		entry.cutoff = cutoffs[i];
		while (remaining && sum < (unsigned __int128)summary.total * entry.cutoff / CUTOFF_SCALE) {
			const struct bm_row *row = &rows->items[--remaining];

			entry.min_count = row->key[0];
			entry.record_count += row->count;
			bm_add_count(&sum, bm_multiply_sat(row->key[0], row->count));
		}
		summary.entries[i] = entry;
	}
	return summary;
}

uint64_t bm_summary_get_min_count(const struct bm_llvm_summary *summary, uint64_t cutoff)
{
	size_t index = 0;

	while (index + 1 < BM_SUMMARY_CUTOFF_COUNT && summary->entries[index].cutoff < cutoff)
		index++;
	return summary->entries[index].min_count;
}
