#include "aggregator/bmprof/block_decoder.h"

#include "common/cursor.h"
#include "common/profile/bmprof_format.h"

#include <errno.h>

constexpr uint64_t CONTINUATION_BITS = 0x8080808080808080; /* of 8 varint bytes */
constexpr size_t PADDING = 8; /* bytes after a column, so that whole words can be loaded */

constexpr uint64_t FIELD_TABLE = 1;
constexpr uint64_t FIELD_FIRST_COLUMN = 2;
constexpr uint64_t FIELD_EXTENSION = 7;

/* Copies the columns of the message at cursor into decoder, concatenating the occurrences of each, packed or
 * not. Sets *table, and *extension if the message has that field. Returns 0, -EBADMSG or -ENOMEM. */
static int split_columns(struct bm_block_decoder *decoder, struct bm_cursor cursor, uint64_t *table,
			 struct bm_cursor *extension)
{
	*table = 0;
	for (size_t i = 0; i < BM_BLOCK_COLUMN_COUNT; i++)
		decoder->columns[i].count = 0;
	while (cursor.remaining) {
		struct bm_wire_field field;

		if (!bm_cursor_read_wire_field(&cursor, &field) ||
		    (field.number == FIELD_TABLE && field.type != BM_WIRE_VARINT))
			return -EBADMSG;
		if (field.number == FIELD_TABLE)
			*table = field.value;
		if (field.number == FIELD_EXTENSION && field.type == BM_WIRE_BYTES)
			*extension = field.bytes;

		uint64_t column = field.number - FIELD_FIRST_COLUMN;

		if (column >= BM_BLOCK_COLUMN_COUNT)
			continue;
		if ((field.type != BM_WIRE_VARINT && field.type != BM_WIRE_BYTES) ||
		    (field.bytes.remaining && field.bytes.pos[field.bytes.remaining - 1] & 0x80))
			return -EBADMSG;
		if (!bm_vec_append(&decoder->columns[column], field.bytes.pos, field.bytes.remaining))
			return -ENOMEM;
	}
	for (size_t i = 0; i < BM_BLOCK_COLUMN_COUNT; i++) {
		bm_bytes *column = &decoder->columns[i];

		if (!bm_vec_reserve(column, PADDING))
			return -ENOMEM;
		memset(column->items + column->count, 0x80, PADDING);
	}
	return 0;
}

static size_t count_varints(const bm_bytes *column)
{
	size_t count = 0;

	for (size_t i = 0; i < column->count; i += 8)
		count += ((~bm_load64(column->items + i) & CONTINUATION_BITS) >> 7) *
				 (CONTINUATION_BITS >> 7) >>
			 56;
	return count;
}

/* Reads the varint at *position, which must end inside its column. Lengths of up to 4 bytes are decoded
 * without a branch, because it would be unpredictable. */
static inline uint64_t read_varint(const uint8_t **position, bool *is_overlong)
{
	uint32_t word = bm_load32(*position), stop_bits = ~word & (uint32_t)CONTINUATION_BITS;

	if (__builtin_expect(!stop_bits, 0)) {
		struct bm_cursor cursor = bm_cursor_make(*position, SIZE_MAX);
		uint64_t value = bm_cursor_read_uleb128(&cursor);

		*position = cursor.pos;
		*is_overlong |= cursor.overrun;
		return value;
	}
	*position += (unsigned)__builtin_ctz(stop_bits) / 8 + 1;
	word &= stop_bits ^ (stop_bits - 1);
	word = (word & 0x007f007f) | (word & 0x7f007f00) >> 1;
	return (word & 0x3fff) | (word >> 16) << 14;
}

static inline int64_t decode_zigzag(uint64_t zigzag)
{
	return (int64_t)((zigzag >> 1) ^ -(zigzag & 1));
}

/* Decodes count rows, interleaving the columns for instruction-level parallelism. Returns the largest key. */
[[gnu::always_inline]] static inline uint64_t decode_rows(const bm_bytes *columns, struct bm_row *rows,
							  size_t count, bool has_context, bool *is_invalid)
{
	const uint8_t *key0 = columns[0].items, *key1 = columns[1].items, *key2 = columns[2].items,
		      *counts = columns[3].items, *extras = columns[4].items;
	uint64_t first = 0, previous = 0, max_key = 0;
	bool is_overlong = false;

	for (struct bm_row *row = rows; row < rows + count; row++) {
		first += (uint64_t)decode_zigzag(read_varint(&key0, &is_overlong));

		uint64_t second = bm_bmprof_decode_delta(decode_zigzag(read_varint(&key1, &is_overlong)),
							 has_context ? previous : first);

		previous = has_context && !second ? previous : second;

		uint64_t third =
			bm_bmprof_decode_delta(decode_zigzag(read_varint(&key2, &is_overlong)), previous);

		previous = third ?: previous;
		row->key[0] = first;
		row->key[1] = second;
		row->key[2] = third;
		row->count = read_varint(&counts, &is_overlong);
		row->extra = *extras < 0x80 ? *extras++ : read_varint(&extras, &is_overlong);
		max_key = MAX(MAX(max_key, first), MAX(second, third));
	}
	*is_invalid = is_overlong;
	return max_key;
}

static int reject_block(const char **reason, const char *text)
{
	*reason = text;
	return -EBADMSG;
}

int bm_block_decode(struct bm_block_decoder *decoder, const bm_bytes *message, size_t binary_count,
		    struct bm_rows tables[BM_TABLE_COUNT], const char **reason)
{
	struct bm_cursor extension = {}, nested_extension;
	uint64_t table;
	bool is_invalid;
	int rc = split_columns(decoder, bm_cursor_make(message->items, message->count), &table, &extension);

	if (!rc && extension.remaining)
		rc = split_columns(decoder, extension, &table, &nested_extension);
	if (rc)
		return rc == -EBADMSG ? reject_block(reason, BM_BMPROF_INVALID_MESSAGE) : rc;
	if (table >= BM_TABLE_COUNT)
		return extension.remaining ? 0 : reject_block(reason, "unknown table");

	struct bm_rows *rows = &tables[table];
	size_t count = count_varints(decoder->columns);

	for (size_t i = 1; i < BM_BLOCK_COLUMN_COUNT; i++)
		if (count_varints(&decoder->columns[i]) != count)
			return reject_block(reason, "columns differ in length");
	if (!count)
		return 0;
	if (!bm_rows_reserve(rows, count))
		return -ENOMEM;

	struct bm_row *end = rows->items + rows->count;
	uint64_t max_key = table >= BM_CONTEXTS
				   ? decode_rows(decoder->columns, end, count, true, &is_invalid)
				   : decode_rows(decoder->columns, end, count, false, &is_invalid);

	if (is_invalid)
		return reject_block(reason, BM_BMPROF_INVALID_MESSAGE);
	if (bm_location_get_binary(max_key) >= binary_count)
		return reject_block(reason, "binary index of a row is out of range");
	rows->count += count;
	return 0;
}

void bm_block_decoder_free(struct bm_block_decoder *decoder)
{
	for (size_t i = 0; i < BM_BLOCK_COLUMN_COUNT; i++)
		bm_vec_free(&decoder->columns[i]);
}
