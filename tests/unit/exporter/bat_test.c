#include "common/error.h"
#include "exporter/elf/bat.h"
#include "tests/unit/property.h"

constexpr size_t FUNCTION_COUNT = 6;
constexpr size_t BLOCKS_PER_FRAGMENT_MAX = 5;
constexpr size_t HEADER_SIZE = 20;
constexpr uint64_t FRAGMENT_SIZE = 0x1000;

/* An encoded note, and the translations that it must yield. */
struct note_model {
	uint8_t bytes[4096];
	size_t size;
	uint64_t seed, address;
	struct {
		uint64_t fragment_address, address, hot_address, input_offset;
	} entries[4 * FUNCTION_COUNT * BLOCKS_PER_FRAGMENT_MAX];
	size_t entry_count;
};

static void append_uleb128(struct note_model *note, uint64_t value)
{
	for (; value >= 0x80; value >>= 7)
		note->bytes[note->size++] = (uint8_t)(value | 0x80);
	note->bytes[note->size++] = (uint8_t)value;
}

static void append_sleb128(struct note_model *note, int64_t value)
{
	for (; value < -64 || value >= 64; value >>= 7)
		note->bytes[note->size++] = (uint8_t)(value | 0x80);
	note->bytes[note->size++] = value & 0x7f;
}

static void append_hash(struct note_model *note)
{
	uint64_t hash = random_word(&note->seed) | 1;

	memcpy(note->bytes + note->size, &hash, sizeof(hash));
	note->size += sizeof(hash);
}

static void append_address(struct note_model *note, uint64_t address)
{
	append_uleb128(note, address - note->address);
	note->address = address;
}

/* Appends block_count blocks, each with one branch, to the table that starts at note->address. */
static void append_entries(struct note_model *note, uint64_t hot_address, uint64_t skew, size_t block_count)
{
	uint64_t start = note->address, unmoved_count = random_below(&note->seed, 2 * block_count + 1);
	uint64_t previous_value = 0, previous_index = 0;

	append_uleb128(note, 2 * block_count);
	append_uleb128(note, unmoved_count);
	for (size_t i = 0; i < howmany(unmoved_count, 8); i++)
		note->bytes[note->size++] = 0xaa; /* Every second entry is a branch. */
	for (size_t i = 0; i < 2 * block_count; i++) {
		append_address(note, note->address + (i ? 2 + random_below(&note->seed, 200) : 0));

		uint64_t offset =
			i < unmoved_count ? note->address - start + skew : random_below(&note->seed, 1 << 20);
		uint64_t value = 2 * offset + i % 2, index = random_below(&note->seed, 1000);

		if (i >= unmoved_count)
			append_sleb128(note, (int64_t)(value - previous_value));
		previous_value = value;
		if (i % 2 == 0) {
			append_hash(note);
			append_uleb128(note, index - previous_index);
			previous_index = index;
		}
		note->entries[note->entry_count++] =
			(typeof(*note->entries)){ start, note->address, hot_address, offset };
	}
}

/* Generates functions with one cold fragment each. With is_bolt19, a cold table's index counts all tables. */
static void generate_note(struct note_model *note, uint64_t seed, bool is_cold_first, bool is_bolt19)
{
	uint64_t hot_base = 0x400000, cold_base = is_cold_first ? 0x200000 : 0x600000;
	size_t cold_count = 1 + random_below(&seed, FUNCTION_COUNT), cold_block_counts[FUNCTION_COUNT];

	*note = (struct note_model){ .bytes = "\5\0\0\0\0\0\0\0\1\0\0\0BOLT",
				     .size = HEADER_SIZE,
				     .seed = seed };
	append_uleb128(note, FUNCTION_COUNT);
	for (size_t i = 0; i < FUNCTION_COUNT; i++) {
		size_t block_count = 1 + random_below(&note->seed, BLOCKS_PER_FRAGMENT_MAX);

		cold_block_counts[i] =
			i < cold_count ? 1 + random_below(&note->seed, BLOCKS_PER_FRAGMENT_MAX) : 0;
		append_address(note, hot_base + i * FRAGMENT_SIZE);
		append_hash(note);
		append_uleb128(note, block_count + cold_block_counts[i]);
		append_uleb128(note, 1);
		append_entries(note, note->address, 0, block_count);
		append_uleb128(note, i + 1); /* the secondary entry point */
	}
	append_uleb128(note, cold_count);
	for (size_t i = 0; i < cold_count; i++) {
		uint64_t skew = random_below(&note->seed, 5000);

		append_address(note, cold_base + i * FRAGMENT_SIZE);
		append_uleb128(note, i ? 1 : is_bolt19 && is_cold_first ? cold_count : 0);
		append_uleb128(note, skew);
		append_entries(note, hot_base + i * FRAGMENT_SIZE, skew, cold_block_counts[i]);
	}
	memcpy(note->bytes + 4, &(uint32_t){ (uint32_t)(note->size - HEADER_SIZE) }, sizeof(uint32_t));
}

static void test_translate_inverts_random_notes(void **)
{
	for (uint64_t seed = 0; seed < 400; seed++) {
		struct note_model note;
		struct bm_bat bat;
		struct bm_bat_location location;
		struct bm_error err;

		generate_note(&note, seed, seed & 1, seed & 2);
		if (bm_bat_parse(&bat, bm_cursor_make(note.bytes, note.size), &err))
			fail_msg("seed %" PRIu64 ": %s", seed, err.message);
		for (auto entry = note.entries; entry < note.entries + note.entry_count; entry++) {
			assert_true(bm_bat_translate(&bat, entry->fragment_address, entry->address + 1,
						     BM_BAT_SOURCE, &location));
			assert_int_equal(location.hot_address, entry->hot_address);
			assert_int_equal(location.input_offset, entry->input_offset);
			assert_true(bm_bat_translate(&bat, entry->fragment_address, entry->address + 1,
						     BM_BAT_TARGET, &location));
			assert_int_equal(location.input_offset, entry->input_offset + 1);
		}
		assert_int_equal(
			bat.secondary_offsets.items[bm_bat_find_table(&bat, 0x402000)->first_secondary], 3);
		assert_false(bm_bat_translate(&bat, 0x1000, 0x1007, BM_BAT_SOURCE, &location));
		assert_int_equal(location.hot_address, 0x1000);
		assert_int_equal(location.input_offset, 7);
		bm_bat_free(&bat);
	}
}

static void test_parse_rejects_every_other_descriptor_size(void **)
{
	struct note_model note;
	struct bm_bat bat;
	struct bm_error err;

	generate_note(&note, 1, false, false);
	for (uint32_t size = 0; size < note.size; size++) {
		memcpy(note.bytes + 4, &size, sizeof(size));

		int rc = bm_bat_parse(&bat, bm_cursor_make(note.bytes, note.size + 4), &err);

		assert_int_equal(rc, size == note.size - HEADER_SIZE ? 0 : -EBADMSG);
		assert_true(!rc || (strstr(err.message, "offset") && !bat.tables.items));
		bm_bat_free(&bat);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_translate_inverts_random_notes),
		cmocka_unit_test(test_parse_rejects_every_other_descriptor_size),
	};

	return cmocka_run_group_tests(tests, nullptr, nullptr);
}
