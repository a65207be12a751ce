/* binary_partition.h: groups the rows of a profile by binary, so that exporting all takes one pass. */
#pragma once
#include "common/profile/profile.h"

/* Borrowed rows of one table. They may include rows of other binaries than the requested one. */
struct bm_row_spans {
	struct bm_row_span {
		const struct bm_row *rows;
		size_t count;
	} items[BM_SHARD_COUNT + 1]; /* The last is reserved for inferred rows. */
	size_t count;
};

/* Loops with row pointing to each row of spans. It expands to two nested loops, so break does not exit it. */
#define bm_spans_each(row, spans)                                                                            \
	bm_vec_each(span_, spans)                                                                            \
		for (const struct bm_row *row = span_->rows; row && row < span_->rows + span_->count; row++)

/* Returns the number of rows in spans. */
static inline size_t bm_spans_count_rows(const struct bm_row_spans *spans)
{
	size_t row_count = 0;

	for (size_t i = 0; i < spans->count; i++)
		row_count += spans->items[i].count;
	return row_count;
}

struct bm_binary_partition {
	struct bm_rows rows[BM_TABLE_COUNT];
	size_t *ends[BM_TABLE_COUNT]; /* the end index in rows, by binary number */
};

/* Copies the rows of profile into partition. Returns 0, or -ENOMEM with partition zeroed. */
[[nodiscard]] int bm_partition_init(struct bm_binary_partition *partition, const struct bm_profile *profile,
				    struct bm_error *err);
/* Frees partition. Accepts a zeroed one. */
void bm_partition_free(struct bm_binary_partition *partition);

/* Points tables to the rows of partition whose source or target is in the binary with this number. */
void bm_partition_get_rows(const struct bm_binary_partition *partition, uint32_t number,
			   struct bm_row_spans tables[BM_TABLE_COUNT]);
/* Points tables to all rows of profile. For a single export, this avoids the copy that a partition makes. */
void bm_profile_get_all_rows(const struct bm_profile *profile, struct bm_row_spans tables[BM_TABLE_COUNT]);
