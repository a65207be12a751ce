/* protobuf-c is the reference decoder for Block messages. */
#include "aggregator/bmprof/block_decoder.h"
#include "common/profile/bmprof_format.h"
#include "proto/branchmill.pb-c.h"
#include "tests/unit/property.h"

#include <errno.h>

static void append_varint(bm_bytes *out, uint64_t value)
{
	do
		assert_true(bm_vec_push(out, (uint8_t)((value & 0x7f) | (value > 0x7f) << 7)));
	while (value >>= 7);
}

/* Splits each column into packed or unpacked segments, interleaved with the table field and unknown fields.
 */
static void generate_message(uint64_t *seed, bm_bytes *out)
{
	size_t rows = random_below(seed, 40);
	bm_bytes segment = {};

	for (size_t row_index = 0, segment_size; row_index < rows; row_index += segment_size) {
		segment_size = 1 + random_below(seed, rows - row_index);
		for (uint64_t field = 2; field < 2 + BM_BLOCK_COLUMN_COUNT + random_below(seed, 2); field++) {
			bool is_packed = segment_size > 1 || random_below(seed, 2);

			segment.count = 0;
			for (size_t i = 0; i < segment_size; i++)
				append_varint(&segment, random_magnitude(seed));
			/* Skip the field number after the columns, which is the extension. */
			append_varint(out, (field + (field == 2 + BM_BLOCK_COLUMN_COUNT)) << 3 |
						   (is_packed ? 2 : 0));
			if (is_packed)
				append_varint(out, segment.count);
			assert_true(bm_vec_append(out, segment.items, segment.count));
		}
		append_varint(out, 1 << 3);
		append_varint(out, random_below(seed, BM_TABLE_COUNT));
	}
	bm_vec_free(&segment);
}

static void check_rows(const Bmprof__Block *block, const struct bm_rows *rows)
{
	bool has_context = block->table >= BMPROF__BLOCK__TABLE__CONTEXTS;
	uint64_t last_present = 0;
	struct bm_row row = {};

	assert_int_equal(rows->count, block->n_count);
	for (size_t i = 0; i < rows->count; i++) {
		row.key[0] += (uint64_t)block->key0[i];
		for (size_t k = 1; k < BM_ROW_KEYS; k++) {
			row.key[k] = bm_bmprof_decode_delta((k == 1 ? block->key1 : block->key2)[i],
							    has_context ? last_present : row.key[k - 1]);
			last_present = row.key[k] ?: last_present;
		}
		row.count = block->count[i];
		row.extra = block->extra[i];
		assert_memory_equal(&row, &rows->items[i], sizeof(row));
	}
}

static void test_decode_matches_protobuf_c(void **)
{
	struct bm_block_decoder decoder = {};

	for (uint64_t iteration = 0, seed = 1; iteration < 4000; iteration++) {
		struct bm_rows tables[BM_TABLE_COUNT] = {};
		const char *reason = nullptr;
		bm_bytes message = {};

		generate_message(&seed, &message);
		if (iteration % 2 && message.count)
			message.items[random_below(&seed, message.count)] ^= 1 << random_below(&seed, 8);

		int rc = bm_block_decode(&decoder, &message, BM_BINARIES_MAX, tables, &reason);
		Bmprof__Block *block = bmprof__block__unpack(nullptr, message.count, message.items);

		assert_true(rc ? rc == -EBADMSG && reason && iteration % 2 : block || iteration % 2);
		if (!rc && block && !block->extension.len)
			check_rows(block, &tables[block->table]);
		bmprof__block__free_unpacked(block, nullptr);
		for (size_t i = 0; i < BM_TABLE_COUNT; i++)
			bm_rows_free(&tables[i]);
		bm_vec_free(&message);
	}
	bm_block_decoder_free(&decoder);
}

static void test_invalid_message_is_rejected_without_rows(void **)
{
#define OTHER_COLUMNS "\x18\x01\x20\x01\x28\x01\x30\x01"
	static const struct {
		const char *message, *reason;
	} cases[] = {
		{ "\x08\x7f", "unknown table" },
		{ "\x3a\x08" OTHER_COLUMNS, "columns differ in length" },
		{ OTHER_COLUMNS, "columns differ in length" },
		{ "\x10\x80\x80\x80\x80\x80\x80\x10" OTHER_COLUMNS, "binary index of a row is out of range" },
		{ "\x12\x02\x01\x81" OTHER_COLUMNS, BM_BMPROF_INVALID_MESSAGE },
		{ "\x12\x0b\x81\x81\x81\x81\x81\x81\x81\x81\x81\x81\x01" OTHER_COLUMNS,
		  BM_BMPROF_INVALID_MESSAGE },
		{ "\x12\x7f\x01", BM_BMPROF_INVALID_MESSAGE },
		{ "\x15\x01\x01\x01\x01", BM_BMPROF_INVALID_MESSAGE },
	};

	for (size_t i = 0; i < BM_COUNT(cases); i++) {
		const bm_bytes message = { (uint8_t *)cases[i].message, strlen(cases[i].message), 0 };
		struct bm_block_decoder decoder = {};
		struct bm_rows tables[BM_TABLE_COUNT] = {};
		const char *reason = "";

		assert_int_equal(bm_block_decode(&decoder, &message, 2, tables, &reason), -EBADMSG);
		assert_string_equal(reason, cases[i].reason);
		assert_int_equal(tables->count, 0);
		bm_rows_free(tables);
		bm_block_decoder_free(&decoder);
	}
}

static void test_extension_is_decoded_only_for_known_table(void **)
{
	static const struct {
		const char *message;
		size_t expected_row_count;
	} cases[] = { { "\x3a\x0c\x08\x04\x10\x08" OTHER_COLUMNS, 1 },
		      { "\x3a\x0c\x08\x7f\x10\x08" OTHER_COLUMNS, 0 } };

	for (size_t i = 0; i < BM_COUNT(cases); i++) {
		const bm_bytes message = { (uint8_t *)cases[i].message, strlen(cases[i].message), 0 };
		struct bm_block_decoder decoder = {};
		struct bm_rows tables[BM_TABLE_COUNT] = {};
		const char *reason = nullptr;

		assert_int_equal(bm_block_decode(&decoder, &message, 2, tables, &reason), 0);
		assert_int_equal(tables[BM_WALK_ENDS].count, cases[i].expected_row_count);
		bm_rows_free(&tables[BM_WALK_ENDS]);
		bm_block_decoder_free(&decoder);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(test_decode_matches_protobuf_c),
					    cmocka_unit_test(test_invalid_message_is_rejected_without_rows),
					    cmocka_unit_test(
						    test_extension_is_decoded_only_for_known_table) };

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
