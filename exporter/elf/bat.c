#include "exporter/elf/bat.h"

#include "common/error.h"
#include "common/profile/rows.h"

#include <inttypes.h>

#define REMEDY "optimize the original binary again with -enable-bat and BOLT 19 to 22"

constexpr uint32_t NT_BOLT_BAT = 1;

struct bat_parser {
	struct bm_bat *bat;
	struct bm_cursor cur;
	const uint8_t *section_start;
	uint64_t address; /* Addresses are deltas, modulo 2^64, through both lists of tables. */
	uint64_t hot_index;
	struct bm_error *err;
};

static int fail_field(const struct bat_parser *parser, const char *field, uint64_t value)
{
	size_t offset = (size_t)(parser->cur.pos - parser->section_start);

	if (parser->cur.overrun)
		return bm_fail(parser->err, -EBADMSG, "truncated or overlong field at offset %zu", offset);
	return bm_fail(parser->err, -EBADMSG, "invalid %s %" PRIu64 " before offset %zu", field, value,
		       offset);
}

/* Fails if value exceeds max_value, or if any read so far has failed. */
static int check_field(const struct bat_parser *parser, const char *field, uint64_t value, uint64_t max_value)
{
	return parser->cur.overrun || value > max_value ? fail_field(parser, field, value) : 0;
}

/* Reads the number of items that follow, each of at least one byte. */
static int read_count(struct bat_parser *parser, const char *field, uint32_t *count)
{
	uint64_t value = bm_cursor_read_uleb128(&parser->cur);

	*count = (uint32_t)value;
	return check_field(parser, field, value, parser->cur.remaining);
}

/* Appends the entries of table. The first ones, as many as a bitmap has bits, are at their input offset minus
 * skew, and only their kind is stored. */
static int read_entries(struct bat_parser *parser, struct bm_bat_table *table, uint64_t skew)
{
	struct bm_cursor *cur = &parser->cur;
	uint64_t tagged_offset = 0, block_index = 0; /* Bit 0 of tagged_offset marks a branch. */
	int rc = read_count(parser, "entry count", &table->entry_count);

	if (rc)
		return rc;

	uint64_t unmoved_count = bm_cursor_read_uleb128(cur);
	const uint8_t *bitmap =
		bm_cursor_read_array(cur, howmany(MIN(unmoved_count, table->entry_count), 8), 1);

	table->first_entry = (uint32_t)parser->bat->entries.count;
	rc = check_field(parser, "count of unmoved entries", unmoved_count, table->entry_count);
	for (uint32_t i = 0; !rc && i < table->entry_count; i++) {
		uint64_t output_offset =
			bm_add_sat(parser->address - table->address, bm_cursor_read_uleb128(cur));
		struct bm_bat_entry entry = { .address = parser->address = table->address + output_offset };

		if (i < unmoved_count)
			tagged_offset = (uint64_t)(uint32_t)(output_offset + skew) << 1 |
					(bitmap[i / 8] >> i % 8 & 1);
		else
			tagged_offset += (uint64_t)bm_cursor_read_sleb128(cur);
		entry.is_branch = tagged_offset & 1;
		entry.input_offset = tagged_offset >> 1 & INT32_MAX;
		if (!entry.is_branch) {
			entry.block_hash = bm_cursor_read_u64(cur);
			block_index += bm_cursor_read_uleb128(cur);
			entry.block_index = (uint32_t)block_index;
		}
		rc = check_field(parser, "output offset", output_offset, MIN(UINT32_MAX, ~table->address))
			     ?: check_field(parser, "input offset", tagged_offset >> 1, INT32_MAX)
			     ?: check_field(parser, "block index", block_index, UINT32_MAX);
		if (!rc && !bm_vec_push(&parser->bat->entries, entry))
			rc = bm_fail_memory(parser->err);
	}
	return rc;
}

static int read_hot_table(struct bat_parser *parser, struct bm_bat_table *table)
{
	uint32_t offset = 0;

	table->hot_address = table->address;
	table->function_hash = bm_cursor_read_u64(&parser->cur);
	table->first_secondary = (uint32_t)parser->bat->secondary_offsets.count;

	uint64_t block_count = bm_cursor_read_uleb128(&parser->cur);
	int rc = check_field(parser, "block count", block_count, UINT32_MAX)
			 ?: read_count(parser, "secondary entry count", &table->secondary_count)
			 ?: read_entries(parser, table, 0);

	table->block_count = (uint32_t)block_count;
	/* The offsets follow BOLT's block order, so a delta can wrap around. */
	for (uint32_t i = 0; !rc && i < table->secondary_count; i++) {
		uint64_t delta = bm_cursor_read_uleb128(&parser->cur);

		offset += (uint32_t)delta;
		rc = check_field(parser, "secondary entry delta", delta, UINT32_MAX);
		if (!rc && !bm_vec_push(&parser->bat->secondary_offsets, offset))
			rc = bm_fail_memory(parser->err);
	}
	return rc;
}

/* Stores the index of the hot table in table->hot_address, for link_cold_tables(). */
static int read_cold_table(struct bat_parser *parser, struct bm_bat_table *table)
{
	table->hot_address = parser->hot_index += bm_cursor_read_uleb128(&parser->cur);
	return read_entries(parser, table, bm_cursor_read_uleb128(&parser->cur));
}

static int read_tables(struct bat_parser *parser, bool is_cold)
{
	uint32_t count;
	int rc = read_count(parser, "table count", &count);

	for (uint32_t i = 0; !rc && i < count; i++) {
		struct bm_bat_table table = { .address = parser->address +=
					      bm_cursor_read_uleb128(&parser->cur) };

		rc = is_cold ? read_cold_table(parser, &table) : read_hot_table(parser, &table);
		if (!rc && !bm_vec_push(&parser->bat->tables, table))
			rc = bm_fail_memory(parser->err);
	}
	return rc;
}

static int compare_by_address(const void *left, const void *right)
{
	return bm_compare_u64(((const struct bm_bat_table *)left)->address,
			      ((const struct bm_bat_table *)right)->address);
}

static uint32_t count_input_blocks(const struct bm_bat *bat, const struct bm_bat_table *table)
{
	uint32_t count = 0;

	for (size_t i = 0; i < table->entry_count; i++)
		count += bat->entries.items[table->first_entry + i].block_hash != 0;
	return count;
}

/* Returns the index of the table that has this number in numbering (NULL: the order of the note), or
 * SIZE_MAX. */
static size_t get_hot_index(const struct bm_rows *numbering, uint64_t number)
{
	if (!numbering)
		return number;
	return number < numbering->count ? numbering->items[number].order.index : SIZE_MAX;
}

/* Sets *score to the number of functions whose tables, linked through numbering, have as many blocks as the
 * input function; to -1 if a cold table refers to no hot table. Returns false if out of memory. */
static bool score_numbering(const struct bm_bat *bat, size_t hot_count, const struct bm_rows *numbering,
			    ptrdiff_t *score)
{
	uint64_t *block_counts = calloc(hot_count + 1, sizeof(*block_counts));

	if (!block_counts)
		return false;
	*score = 0;
	for (size_t i = 0; *score >= 0 && i < bat->tables.count; i++) {
		size_t hot_index =
			i < hot_count ? i : get_hot_index(numbering, bat->tables.items[i].hot_address);

		if (hot_index < hot_count)
			block_counts[hot_index] += count_input_blocks(bat, &bat->tables.items[i]);
		else
			*score = -1;
	}
	for (size_t i = 0; *score >= 0 && i < hot_count; i++)
		*score += block_counts[i] == bat->tables.items[i].block_count;
	free(block_counts);
	return true;
}

/* Replaces the index in each cold table with the address of its hot table. BOLT 19 numbers all tables by
 * address, and later versions only the hot ones. That differs if cold code precedes hot code, as with
 * -hot-functions-at-end, and then the block counts tell which one applies. */
static int link_cold_tables(struct bm_bat *bat, size_t hot_count, struct bm_error *err)
{
	struct bm_bat_table *tables = bat->tables.items;
	struct bm_rows by_address;
	ptrdiff_t hot_score, address_score;

	if (!bm_rows_init(&by_address, bat->tables.count))
		return bm_fail_memory(err);
	for (size_t i = 0; i < bat->tables.count; i++)
		by_address.items[by_address.count++] =
			(struct bm_row){ .order = { tables[i].address, 0, i } };
	bm_rows_combine(&by_address, 1);

	int rc = 0;

	if (!score_numbering(bat, hot_count, nullptr, &hot_score) ||
	    !score_numbering(bat, hot_count, &by_address, &address_score))
		rc = bm_fail_memory(err);
	else if (hot_score < 0 && address_score < 0)
		rc = bm_fail(err, -EBADMSG, "a cold table refers to none of the %zu hot tables", hot_count);
	for (size_t i = hot_count; !rc && i < bat->tables.count; i++)
		tables[i].hot_address =
			tables[get_hot_index(address_score > hot_score ? &by_address : nullptr,
					     tables[i].hot_address)]
				.address;
	bm_rows_free(&by_address);
	return rc;
}

static int sort_tables(struct bm_bat *bat, struct bm_error *err)
{
	bm_vec_sort(&bat->tables, compare_by_address);
	for (size_t i = 1; i < bat->tables.count; i++)
		if (bat->tables.items[i].address == bat->tables.items[i - 1].address)
			return bm_fail(err, -EBADMSG, "two tables for address 0x%" PRIx64,
				       bat->tables.items[i].address);
	return 0;
}

/* Returns the descriptor of the ELF note at the start of section. It has overrun set unless the note is
 * complete and has the given owner and type. */
static struct bm_cursor get_note_descriptor(struct bm_cursor section, const char *owner, uint32_t type)
{
	uint64_t owner_size = bm_cursor_read_u32(&section), size = bm_cursor_read_u32(&section);
	bool is_match = bm_cursor_read_u32(&section) == type && owner_size == strlen(owner) + 1;
	const uint8_t *name = bm_cursor_read_array(&section, howmany(owner_size, 4), 4);
	const uint8_t *descriptor = bm_cursor_read_array(&section, size, 1);

	if (section.overrun || !is_match || memcmp(name, owner, owner_size))
		return (struct bm_cursor){ .overrun = true };
	return bm_cursor_make(descriptor, size);
}

/* Returns whether descriptor consists of the fixed-width tables that BOLT wrote before version 18. */
static bool has_fixed_width_encoding(struct bm_cursor descriptor)
{
	for (uint32_t count = bm_cursor_read_u32(&descriptor); count && !descriptor.overrun; count--) {
		bm_cursor_read_u64(&descriptor);
		bm_cursor_read_array(&descriptor, bm_cursor_read_u32(&descriptor), 2 * sizeof(uint32_t));
	}
	bm_cursor_read_array(&descriptor, bm_cursor_read_u32(&descriptor), 2 * sizeof(uint64_t));
	return !descriptor.overrun && !descriptor.remaining;
}

/* The note has no version field, so only a descriptor that decodes up to its last byte is accepted. */
int bm_bat_parse(struct bm_bat *bat, struct bm_cursor section, struct bm_error *err)
{
	struct bm_cursor descriptor = get_note_descriptor(section, "BOLT", NT_BOLT_BAT);
	struct bat_parser parser = { bat, descriptor, section.pos, .err = err };

	*bat = (struct bm_bat){};
	if (descriptor.overrun)
		return bm_fail(err, -EBADMSG, "no complete note with owner BOLT and type 1 at offset 0");

	int rc = read_tables(&parser, false);
	size_t hot_count = bat->tables.count;

	rc = rc ?: read_tables(&parser, true);
	rc = rc ?: check_field(&parser, "count of trailing bytes", parser.cur.remaining, 0);
	rc = rc ?: link_cold_tables(bat, hot_count, err);
	rc = rc ?: sort_tables(bat, err);
	if (rc == -EBADMSG && has_fixed_width_encoding(descriptor))
		bm_error_set(err, "the encoding of BOLT 17 or older, at offset %td",
			     descriptor.pos - section.pos);
	if (rc)
		bm_bat_free(bat);
	return rc;
}

/* Returns the contents of the section called name, which are empty if it is missing or outside the file. */
static struct bm_cursor get_section_bytes(const struct bm_elf *file, const char *name)
{
	struct bm_cursor image = file->image;
	GElf_Shdr header;

	if (!bm_elf_find_section(file, 0, name, &header) ||
	    !bm_cursor_read_array(&image, header.sh_offset, 1))
		return bm_cursor_make(file->image.pos, 0);
	return bm_cursor_make(image.pos, MIN(header.sh_size, image.remaining));
}

/* Returns BOLT's revision and the name by which it was run. Many builds of BOLT have no revision. */
static struct bm_cursor get_producer(const struct bm_elf *file)
{
	static const char separator[] = "command line: ", unknown[] = "unknown";
	struct bm_cursor text =
		get_note_descriptor(get_section_bytes(file, ".note.bolt_info"), "GNU", NT_GNU_GOLD_VERSION);
	const uint8_t *end =
		text.overrun ? nullptr : memmem(text.pos, text.remaining, separator, strlen(separator));

	if (!end)
		return bm_cursor_make(unknown, strlen(unknown));
	for (end += strlen(separator); end < text.pos + text.remaining && *end != ' ';)
		end++;
	return bm_cursor_make(text.pos, MIN((size_t)(end - text.pos), 256));
}

int bm_bat_read(struct bm_bat *bat, const struct bm_elf *file, struct bm_error *err)
{
	*bat = (struct bm_bat){};
	if (!bm_elf_is_bolt_output(file))
		return 0;
	if (!bm_elf_has_section(file, BM_BAT_SECTION))
		return bm_fail(
			err, -ENODATA,
			"%s: BOLT optimized it without --enable-bat, so its addresses cannot be translated to the original binary; "
			"profile the original, or " REMEDY,
			file->path);

	int rc = bm_bat_parse(bat, get_section_bytes(file, BM_BAT_SECTION), err);

	bat->has_moved_functions = !rc && bm_elf_has_section(file, ".bolt.org.text");
	if (rc != -EBADMSG)
		return rc;

	struct bm_cursor producer = get_producer(file);

	return bm_fail(err, rc,
		       "%s: " BM_BAT_SECTION
		       " is corrupt or from an unsupported BOLT: %s (producer: %.*s); " REMEDY
		       ", or write -f bolt-preagg and pass that to the producer's perf2bolt --pa",
		       file->path, err->message, (int)producer.remaining, producer.pos);
}

void bm_bat_free(struct bm_bat *bat)
{
	bm_vec_free(&bat->tables);
	bm_vec_free(&bat->entries);
	bm_vec_free(&bat->secondary_offsets);
	*bat = (struct bm_bat){};
}

const struct bm_bat_table *bm_bat_find_table(const struct bm_bat *bat, uint64_t fragment_address)
{
	size_t index = bm_vec_rank(&bat->tables, address, fragment_address);

	if (index == bat->tables.count || bat->tables.items[index].address != fragment_address)
		return nullptr;
	return &bat->tables.items[index];
}

const struct bm_bat_entry *bm_bat_find_entry(const struct bm_bat *bat, const struct bm_bat_table *table,
					     uint64_t address)
{
	if (!table->entry_count)
		return nullptr;

	const struct bm_bat_entry *entries = &bat->entries.items[table->first_entry];
	size_t count = bm_find_lower_bound(&entries->address, table->entry_count, sizeof(*entries),
					   bm_add_sat(address, 1));

	return count ? &entries[count - 1] : nullptr;
}

bool bm_bat_translate(const struct bm_bat *bat, uint64_t fragment_address, uint64_t address,
		      enum bm_bat_role role, struct bm_bat_location *location)
{
	const struct bm_bat_table *table = bm_bat_find_table(bat, fragment_address);
	const struct bm_bat_entry *entry = table ? bm_bat_find_entry(bat, table, address) : nullptr;

	*location = (struct bm_bat_location){ table ? table->hot_address : fragment_address,
					      address - fragment_address };
	if (entry)
		location->input_offset = (uint64_t)entry->input_offset +
					 (role == BM_BAT_TARGET ? address - entry->address : 0);
	return table;
}
