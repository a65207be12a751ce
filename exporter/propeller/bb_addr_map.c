#include "exporter/propeller/bb_addr_map.h"

#include "common/error.h"
#include "common/util.h"
#include "exporter/elf/relocations.h"

constexpr int SECTION_TYPE_V0 = 0x6fff4c08;
constexpr int SECTION_TYPE = 0x6fff4c0a;
constexpr int VERSION_MAX = 6;

enum block_map_feature {
	ENTRY_COUNT = 1,
	FREQUENCIES = 2,
	PROBABILITIES = 4,
	MULTIPLE_RANGES = 8,
	NO_BLOCKS = 16,
	CALL_ENDS = 32,
	HASHES = 64,
	POST_LINK = 128,
	FUNCTION_GUID = 256,
	ALL_FEATURES = 511,
};

struct block_map_parser {
	struct bm_cursor cursor;
	struct bm_block_map *map;
	size_t address_size;
	unsigned version, features; /* of the current function */
	uint64_t block_count;	    /* of the current function, omitted blocks included */
};

/* A value above INT32_MAX, which no valid map has, sets overrun and so is reported as corruption. */
static uint32_t read_uleb31(struct bm_cursor *cursor)
{
	uint64_t value = bm_cursor_read_uleb128(cursor);

	cursor->overrun |= value > INT32_MAX;
	return (uint32_t)value;
}

static struct bm_basic_block parse_block(struct block_map_parser *parser, uint32_t position,
					 uint64_t range_start, uint64_t previous_end)
{
	struct bm_cursor *cursor = &parser->cursor;
	struct bm_basic_block block = { .id = parser->version >= 2 ? read_uleb31(cursor) : position,
					.range = (uint32_t)parser->map->ranges.count };

	block.start = (parser->version ? previous_end : range_start) + read_uleb31(cursor);
	/* With CALL_ENDS, the size field is relative to the end of the last call. */
	for (uint32_t calls = parser->features & CALL_ENDS ? read_uleb31(cursor) : 0;
	     calls && !cursor->overrun; calls--)
		block.size += read_uleb31(cursor);
	block.size += read_uleb31(cursor);
	block.flags = read_uleb31(cursor);
	if (parser->features & HASHES)
		block.hash = bm_cursor_read_u64(cursor);
	cursor->overrun |= block.start < previous_end || block.start + block.size < block.start;
	return block;
}

/* Returns false if out of memory. */
static bool parse_range(struct block_map_parser *parser)
{
	struct bm_block_map *map = parser->map;
	struct bm_block_range range = { bm_cursor_read_uint(&parser->cursor, parser->address_size),
					(uint32_t)map->blocks.count, 0, (uint32_t)map->functions.count };
	uint32_t count = read_uleb31(&parser->cursor);
	uint64_t end = range.start;

	parser->block_count += count;
	for (; !(parser->features & NO_BLOCKS) && range.count < count && !parser->cursor.overrun;
	     range.count++) {
		struct bm_basic_block block = parse_block(parser, range.count, range.start, end);

		end = block.start + block.size;
		if (map->blocks.count == BM_NO_BLOCK - 1 || !bm_vec_push(&map->blocks, block))
			return false;
	}
	if (!range.count)
		return true;
	map->blocks.items[map->blocks.count - 1].flags &= ~(uint32_t)BM_BLOCK_FALLS_THROUGH;
	return bm_vec_push(&map->ranges, range);
}

/* Skips the compiler's PGO analysis data, which the profile supersedes. */
static void skip_estimates(struct block_map_parser *parser)
{
	struct bm_cursor *cursor = &parser->cursor;
	unsigned post_link = !!(parser->features & POST_LINK);

	if (parser->features & ENTRY_COUNT)
		bm_cursor_read_uleb128(cursor);
	if (!(parser->features & (FREQUENCIES | PROBABILITIES | POST_LINK)))
		return;
	for (uint64_t block = 0; block < parser->block_count && !cursor->overrun; block++) {
		for (unsigned i = !!(parser->features & FREQUENCIES) + post_link; i; i--)
			bm_cursor_read_uleb128(cursor);

		uint64_t successor_count = parser->features & PROBABILITIES ? read_uleb31(cursor) : 0;

		for (uint64_t i = successor_count * (2 + post_link); i && !cursor->overrun; i--)
			bm_cursor_read_uleb128(cursor);
	}
}

static bool parse_function(struct block_map_parser *parser)
{
	struct bm_block_map *map = parser->map;
	struct bm_mapped_function function = { (uint32_t)map->blocks.count, 0, parser->features & HASHES };

	parser->block_count = 0;
	if (parser->features & FUNCTION_GUID)
		bm_cursor_read_u64(&parser->cursor);
	for (uint32_t ranges = parser->features & MULTIPLE_RANGES ? read_uleb31(&parser->cursor) : 1;
	     ranges && !parser->cursor.overrun; ranges--)
		if (!parse_range(parser))
			return false;
	skip_estimates(parser);
	function.count = (uint32_t)map->blocks.count - function.first;
	return !function.count || bm_vec_push(&map->functions, function);
}

static int compare_by_start(const void *left, const void *right)
{
	const struct bm_block_range *a = left, *b = right;

	/* A search finds the last of several folded functions, so the first in the map must sort last. */
	return bm_compare_u64(a->start, b->start) ?: bm_compare_u64(b->first, a->first);
}

int bm_block_map_parse(struct bm_block_map *map, const void *data, size_t size, bool is_legacy,
		       size_t address_size, const char *name, struct bm_error *err)
{
	struct block_map_parser parser = { bm_cursor_make(data, size), map, .address_size = address_size };

	while (parser.cursor.remaining) {
		size_t offset = size - parser.cursor.remaining;

		parser.version = is_legacy ? 0 : (unsigned)bm_cursor_read_uint(&parser.cursor, 1);
		if (parser.version > VERSION_MAX)
			return bm_fail(
				err, -ENOTSUP,
				"%s: its block map has version %u at offset %zu; versions up to %d are known",
				name, parser.version, offset, VERSION_MAX);
		parser.features = is_legacy ? 0
					    : (unsigned)bm_cursor_read_uint(&parser.cursor,
									    parser.version >= 5 ? 2 : 1);
		if (parser.features > ALL_FEATURES)
			return bm_fail(err, -ENOTSUP,
				       "%s: its block map has unknown features (%#x) at offset %zu", name,
				       parser.features, offset);
		map->version = MAX(map->version, parser.version);
		if (!parse_function(&parser))
			return bm_fail_memory(err);
		if (parser.cursor.overrun)
			return bm_fail(err, -EBADMSG,
				       "%s: its block map is corrupt in the function at offset %zu", name,
				       offset);
	}
	return 0;
}

static int read_section(const struct bm_elf *file, Elf_Scn *section, const GElf_Shdr *header,
			struct bm_block_map *map, struct bm_error *err)
{
	size_t address_size = gelf_fsize(file->elf, ELF_T_ADDR, 1, EV_CURRENT);
	bool is_readable = !(header->sh_flags & SHF_COMPRESSED) || elf_compress(section, 0, 0) >= 0;
	Elf_Data *data = is_readable ? elf_getdata(section, nullptr) : nullptr;
	uint8_t *copy = nullptr;

	if (!data || (data->d_size && !data->d_buf))
		return bm_fail(err, -EBADMSG, "%s: cannot read its block map: %s", file->path,
			       elf_errmsg(-1));
	if (file->header.e_type == ET_REL && data->d_size) {
		if (!(copy = malloc(data->d_size)))
			return bm_fail_memory(err);
		bm_elf_apply_relocations(file, section, memcpy(copy, data->d_buf, data->d_size),
					 data->d_size);
	}

	int rc = bm_block_map_parse(map, copy ? copy : data->d_buf, data->d_size,
				    header->sh_type == SECTION_TYPE_V0, address_size, file->path, err);

	free(copy);
	return rc;
}

/* Fills map->by_address. Omits empty ranges, such as a cold part with only an unreachable block, because they
 * can start at the same address as another range. Returns false if out of memory. */
static bool index_ranges(struct bm_block_map *map)
{
	bm_vec_each(range, &map->ranges) {
		const struct bm_basic_block *last = &map->blocks.items[range->first + range->count - 1];

		if (last->start + last->size > range->start && !bm_vec_push(&map->by_address, *range))
			return false;
	}
	bm_vec_sort(&map->by_address, compare_by_start);
	return true;
}

int bm_block_map_read(const struct bm_elf *file, struct bm_block_map *map, struct bm_error *err)
{
	GElf_Shdr header;
	size_t text = elf_ndxscn(bm_elf_find_section(file, 0, ".text", &header));
	int rc = 0;

	*map = (struct bm_block_map){};
	for (Elf_Scn *section = nullptr; !rc && (section = elf_nextscn(file->elf, section));)
		if (gelf_getshdr(section, &header) &&
		    (header.sh_type == SECTION_TYPE || header.sh_type == SECTION_TYPE_V0) &&
		    (file->header.e_type != ET_REL || header.sh_link == text))
			rc = read_section(file, section, &header, map, err);
	if (!rc && !index_ranges(map))
		rc = bm_fail_memory(err);
	if (rc)
		bm_block_map_free(map);
	return rc;
}

void bm_block_map_free(struct bm_block_map *map)
{
	bm_vec_free(&map->blocks);
	bm_vec_free(&map->ranges);
	bm_vec_free(&map->functions);
	bm_vec_free(&map->by_address);
}

/* Returns the last block that starts at or before address, or NULL. */
static const struct bm_basic_block *find_preceding_block(const struct bm_block_map *map, uint64_t address)
{
	size_t end = bm_vec_rank(&map->by_address, start, bm_add_sat(address, 1));

	if (!end)
		return nullptr;

	const struct bm_block_range *range = &map->by_address.items[end - 1];
	const struct bm_basic_block *first = &map->blocks.items[range->first];

	end = bm_find_lower_bound(&first->start, range->count, sizeof(*first), bm_add_sat(address, 1));
	return end ? &first[end - 1] : nullptr;
}

uint32_t bm_block_map_find_source(const struct bm_block_map *map, uint64_t address)
{
	const struct bm_basic_block *block = find_preceding_block(map, address);

	return block && address - block->start < block->size ? (uint32_t)(block - map->blocks.items)
							     : BM_NO_BLOCK;
}

uint32_t bm_block_map_find_target(const struct bm_block_map *map, uint64_t address)
{
	const struct bm_basic_block *block = find_preceding_block(map, address);

	if (!block || address - block->start > block->size)
		return BM_NO_BLOCK;

	const struct bm_basic_block *first = &map->blocks.items[map->ranges.items[block->range].first];

	while (block > first && block[-1].start == address)
		block--;
	return (uint32_t)(block - map->blocks.items);
}
