#include "aggregator/counting/row_buffer.h"

#include "common/huge_pages.h"

constexpr size_t CAPACITY_MIN = 1 << 12;
constexpr size_t CAPACITY_MAX = 1 << 20;

static void write_row(const struct bm_row_buffer *buffer, const struct bm_buffered_row *row)
{
	bm_table_writer_add(
		buffer->writers[row->table],
		&(struct bm_row){ .key = { row->key[0], row->key[1], row->key[2] }, .count = row->count });
}

static inline size_t get_home_slot(const struct bm_row_buffer *buffer, const struct bm_buffered_row *row)
{
	uint64_t hash = row->key[0] * UINT64_C(0x9e3779b97f4a7c15) +
			row->key[1] * UINT64_C(0xd6e8feb86659fd93) +
			row->key[2] * UINT64_C(0xa0761d6478bd642f);

	return (hash >> 32) * buffer->capacity >> 32;
}

/* Adds row to its sum, probing from the slot at index. */
static inline void add_row(struct bm_row_buffer *buffer, size_t index, const struct bm_buffered_row *row)
{
	for (;; index = (index + 1) & (buffer->capacity - 1)) {
		struct bm_buffered_row *slot = &buffer->slots[index];
		uint64_t difference = (slot->key[0] ^ row->key[0]) | (slot->key[1] ^ row->key[1]) |
				      (slot->key[2] ^ row->key[2]) | (slot->table ^ row->table);

		if (!difference) {
			if (slot->count + row->count < row->count)
				write_row(buffer, row);
			else
				slot->count += row->count;
			return;
		}
		if (!slot->table) {
			*slot = *row;
			buffer->used_count++;
			return;
		}
	}
}

/* Replaces the slots with capacity new ones. The old rows go to the writers unless they fit. */
static void replace_slots(struct bm_row_buffer *buffer, size_t capacity)
{
	struct bm_buffered_row *old_slots = buffer->slots;
	size_t old_capacity = buffer->capacity;

	buffer->slots = capacity ? bm_pages_alloc(capacity * sizeof(*old_slots)) : nullptr;
	buffer->capacity = buffer->slots ? capacity : 0;
	buffer->used_count = 0;
	for (size_t i = 0; i < old_capacity; i++) {
		if (old_slots[i].table && buffer->capacity > old_capacity)
			add_row(buffer, get_home_slot(buffer, &old_slots[i]), &old_slots[i]);
		else if (old_slots[i].table)
			write_row(buffer, &old_slots[i]);
	}
	bm_pages_free(old_slots, old_capacity * sizeof(*old_slots));
}

void bm_row_buffer_drain(struct bm_row_buffer *buffer)
{
	uint32_t indices[BM_ROW_BATCH_SIZE];
	size_t count = buffer->batch_count;

	if (buffer->used_count + count > buffer->capacity / 2)
		replace_slots(buffer, MIN(MAX(4 * buffer->capacity, CAPACITY_MIN), CAPACITY_MAX));
	for (size_t i = 0; buffer->slots && i < count; i++) {
		indices[i] = (uint32_t)get_home_slot(buffer, &buffer->batch[i]);
		__builtin_prefetch(&buffer->slots[indices[i]], 1);
	}
	for (size_t i = 0; i < count; i++) {
		if (buffer->slots)
			add_row(buffer, indices[i], &buffer->batch[i]);
		else
			write_row(buffer, &buffer->batch[i]);
	}
	buffer->batch_count = 0;
}

void bm_row_buffer_flush(struct bm_row_buffer *buffer)
{
	bm_row_buffer_drain(buffer);
	replace_slots(buffer, 0);
}
