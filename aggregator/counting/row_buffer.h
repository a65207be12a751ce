/* row_buffer.h: one worker's private sums of rows, which reach the shared tables only when it is full.
 * Updates are batched, so that their cache misses overlap. */
#pragma once
#include "common/profile/profile.h"

constexpr size_t BM_ROW_BATCH_SIZE = 256;

struct bm_buffered_row {
	uint64_t key[BM_ROW_KEYS];
	uint32_t count;
	uint32_t table; /* an enum bm_table other than BM_TRACES; 0 if the slot is free */
};

/* The owner sets writers, and zeroes the other members. */
struct bm_row_buffer {
	struct bm_table_writer *const *writers; /* one for each table */
	struct bm_buffered_row *slots;
	size_t capacity, used_count, batch_count;
	struct bm_buffered_row batch[BM_ROW_BATCH_SIZE];
};

/* Adds the batch to the sums. If allocation fails, rows go to the writers sooner. */
void bm_row_buffer_drain(struct bm_row_buffer *buffer);
/* Passes all rows to the writers, and frees the slots. */
void bm_row_buffer_flush(struct bm_row_buffer *buffer);

/* Adds row to buffer if is_used, without a branch on that. */
static inline void bm_row_buffer_add(struct bm_row_buffer *buffer, struct bm_buffered_row row, bool is_used)
{
	buffer->batch[buffer->batch_count] = row;
	buffer->batch_count += is_used;
	if (buffer->batch_count == BM_ROW_BATCH_SIZE)
		bm_row_buffer_drain(buffer);
}
