#include "exporter/llvm/probe_sections.h"

#include "exporter/source/source_profile.h"

#include <inttypes.h>

constexpr int SUFFIX_COUNT_MAX = 8;

/* The fields of the byte that follows a probe's index. */
enum probe_flags {
	KIND_MASK = 0x0f, /* 0: a block, 1: an indirect call, 2: a direct call */
	KIND_MAX = 2,
	IS_RESERVED = 0x10,
	IS_SENTINEL = 0x20,
	HAS_DISCRIMINATOR = 0x40,
	IS_DELTA = 0x80,
};

struct section_parser {
	const char *path, *section_name;
	struct bm_error *err;
	struct bm_cursor cursor;
	size_t size;
	size_t record_offset; /* of the record that is being parsed */

	const struct bm_probe_index *index;
	struct bm_probe_tree tree;
	uint64_t code_offset;		   /* of the previous probe */
	struct bm_decoded_probes *decoded; /* NULL if the tree is only validated */
};

/* libiberty has this function, but does not install its header. */
void *md5_buffer(const char *buffer, size_t size, void *digest);

uint64_t bm_probe_compute_guid(const char *name, size_t length)
{
	uint64_t digest[2];

	md5_buffer(name, length, digest);
	return digest[0];
}

static void start_record(struct section_parser *parser)
{
	parser->record_offset = parser->size - parser->cursor.remaining;
}

/* Reports the current record as truncated if the cursor has overrun, and otherwise for cause and value. */
static int fail_record(const struct section_parser *parser, const char *cause, uint64_t value)
{
	bool is_truncated = parser->cursor.overrun;

	return bm_fail(parser->err, -EBADMSG,
		       "%s: section %s, offset 0x%zx: %s %" PRIu64
		       "; the section is corrupt, or not in the encoding of LLVM 16 to 22",
		       parser->path, parser->section_name, parser->record_offset,
		       is_truncated ? "truncated record in a section of size" : cause,
		       is_truncated ? parser->size : value);
}

int bm_probe_index_add_descriptors(struct bm_probe_index *index, struct bm_cursor section, const char *path,
				   struct bm_error *err)
{
	struct section_parser parser = { path, ".pseudo_probe_desc", err, section,
					 .size = section.remaining };

	while (parser.cursor.remaining) {
		start_record(&parser);

		uint64_t guid = bm_cursor_read_u64(&parser.cursor);
		uint64_t checksum = bm_cursor_read_u64(&parser.cursor);
		uint64_t length = bm_cursor_read_uleb128(&parser.cursor);
		const char *name = (const char *)bm_cursor_read_array(&parser.cursor, length, 1);

		if (parser.cursor.overrun || !length || memchr(name, 0, length))
			return fail_record(&parser, "invalid function name of length", length);
		if (!bm_hash_map_get(&index->descriptor_positions, guid) &&
		    (!bm_vec_push(&index->descriptors,
				  (struct bm_probe_descriptor){ checksum, name, length }) ||
		     !bm_hash_map_put(&index->descriptor_positions, guid, index->descriptors.count)))
			return bm_fail_memory(err);
	}
	return 0;
}

bool bm_probe_index_add_alias(struct bm_probe_index *index, const char *symbol, uint64_t guid)
{
	uint64_t position = bm_hash_map_get(&index->descriptor_positions, guid);
	const char *dot = symbol + strlen(symbol);

	for (int i = 0;
	     !position && i < SUFFIX_COUNT_MAX && (dot = memrchr(symbol, '.', (size_t)(dot - symbol))); i++)
		position = bm_hash_map_get(&index->descriptor_positions,
					   bm_probe_compute_guid(symbol, (size_t)(dot - symbol)));
	return !position || bm_hash_map_put(&index->descriptor_positions, guid, position);
}

/* Only the first probe of a tree may be a sentinel, which names the symbol of the tree. */
static int parse_probe(struct section_parser *parser, uint32_t node, bool allows_sentinel)
{
	start_record(parser);

	uint64_t index = bm_cursor_read_uleb128(&parser->cursor);
	uint8_t flags = bm_cursor_read_u8(&parser->cursor);
	uint64_t operand = flags & IS_DELTA ? (uint64_t)bm_cursor_read_sleb128(&parser->cursor)
					    : bm_cursor_read_u64(&parser->cursor);
	uint64_t discriminator = flags & HAS_DISCRIMINATOR ? bm_cursor_read_uleb128(&parser->cursor) : 0;

	if (parser->cursor.overrun || (flags & KIND_MASK) > KIND_MAX)
		return fail_record(parser, "unknown probe kind", flags & KIND_MASK);
	if (flags == IS_SENTINEL && allows_sentinel) {
		parser->tree.symbol_guid = operand;
		return 0;
	}
	if (flags & (IS_RESERVED | IS_SENTINEL) || !(flags & IS_DELTA))
		return fail_record(parser, "unknown probe attributes", flags >> 4);
	/* LLVM's text format has 16 bits for an index. */
	if (index > UINT16_MAX)
		return fail_record(parser, "invalid probe index", index);
	if (discriminator > UINT32_MAX)
		return fail_record(parser, "invalid discriminator", discriminator);
	parser->code_offset += operand;
	parser->tree.max_offset = MAX(parser->tree.max_offset, parser->code_offset);

	struct bm_probe probe = { parser->code_offset, node, (uint32_t)index, (uint32_t)discriminator,
				  flags & KIND_MASK };

	return !parser->decoded || bm_vec_push(&parser->decoded->probes, probe) ? 0
										: bm_fail_memory(parser->err);
}

static int parse_node(struct section_parser *parser, uint32_t parent, unsigned depth)
{
	start_record(parser);

	uint64_t call_index = depth ? bm_cursor_read_uleb128(&parser->cursor) : 0;
	uint64_t guid = bm_cursor_read_u64(&parser->cursor);
	uint64_t probe_count = bm_cursor_read_uleb128(&parser->cursor);
	uint64_t child_count = bm_cursor_read_uleb128(&parser->cursor);
	uint64_t position = bm_hash_map_get(&parser->index->descriptor_positions, guid);
	uint32_t node = parser->decoded ? (uint32_t)parser->decoded->nodes.count : 0;
	int rc = 0;

	if (parser->cursor.overrun || !position)
		return fail_record(parser, "no record in .pseudo_probe_desc for GUID", guid);
	if (call_index > UINT16_MAX)
		return fail_record(parser, "invalid call probe index", call_index);
	if (depth >= BM_SOURCE_DEPTH_MAX)
		return fail_record(parser, "inline depth above the limit of", BM_SOURCE_DEPTH_MAX);
	if (!depth)
		parser->tree.symbol_guid = parser->tree.root_guid = guid;
	if (parser->decoded &&
	    !bm_vec_push(&parser->decoded->nodes,
			 (struct bm_probe_node){ parent, (uint32_t)call_index,
						 &parser->index->descriptors.items[position - 1] }))
		return bm_fail_memory(parser->err);
	for (uint64_t i = 0; !rc && i < probe_count; i++)
		rc = parse_probe(parser, node, !depth && !i);
	for (uint64_t i = 0; !rc && i < child_count; i++)
		rc = parse_node(parser, node, depth + 1);
	return rc;
}

int bm_probe_index_add_trees(struct bm_probe_index *index, struct bm_cursor section, const char *path,
			     struct bm_error *err)
{
	struct section_parser parser = { path,	  ".pseudo_probe",   err,
					 section, section.remaining, .index = index };

	while (parser.cursor.remaining) {
		parser.tree = (struct bm_probe_tree){ .sequence_number = index->trees.count,
						      .bytes = parser.cursor };
		parser.code_offset = 0;

		int rc = parse_node(&parser, BM_PROBE_NO_PARENT, 0);

		if (rc)
			return rc;
		parser.tree.bytes.remaining -= parser.cursor.remaining;
		if (!bm_vec_push(&index->trees, parser.tree))
			return bm_fail_memory(err);
	}
	return 0;
}

void bm_probe_index_free(struct bm_probe_index *index)
{
	bm_vec_free(&index->descriptors);
	bm_hash_map_free(&index->descriptor_positions);
	bm_vec_free(&index->trees);
}

bool bm_probe_decode_tree(const struct bm_probe_index *index, const struct bm_probe_tree *tree,
			  struct bm_decoded_probes *decoded)
{
	struct bm_error err;
	struct section_parser parser = { "", "", &err, tree->bytes, .index = index, .decoded = decoded };

	decoded->nodes.count = decoded->probes.count = 0;
	return !parse_node(&parser, BM_PROBE_NO_PARENT, 0);
}
