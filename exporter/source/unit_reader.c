/* Finds the sampled functions of a unit, and reads their inline trees. */
#include "exporter/source/unit_reader.h"

#include "exporter/source/line_counter.h"

#include <dwarf.h>

constexpr int AT_DISCRIMINATOR = 0x2136; /* DW_AT_GNU_discriminator, which dwarf.h lacks */

static bool add_frame(struct unit_reader *reader, uint32_t parent, uint64_t location,
		      struct bm_declaration declaration, uint64_t copy)
{
	bool is_inlined = reader->frames.count && !declaration.is_coroutine_clone;
	uint64_t parent_id = is_inlined ? reader->frames.items[parent].id : BM_SOURCE_ROOT;

	/* clang reads the profile before it splits a coroutine, and so before it can inline a clone of one.
	 */
	if (declaration.is_coroutine_clone)
		location = 0;

	struct inline_frame frame = { .row.instance = { parent_id, location, declaration.name },
				      .id = bm_source_hash_id(parent_id, location, declaration.name),
				      .declaration = declaration,
				      .copy = copy,
				      .parent = parent };

	return bm_vec_push(&reader->frames, frame);
}

/* Caches the declaration, because most functions are inlined many times. */
static bool get_origin_declaration(struct unit_reader *reader, Dwarf_Die *origin, enum bm_variant variant,
				   struct bm_declaration *declaration)
{
	uint64_t key = (uintptr_t)origin->addr << 3 | (variant - BM_VARIANT_DELETING);
	uint64_t index = bm_hash_map_get(&reader->declaration_indices, key);

	if (index)
		*declaration = reader->cached_declarations.items[index - 1];
	return index ||
	       (bm_declaration_read(&reader->context, origin, nullptr, variant, declaration) &&
		bm_vec_push(&reader->cached_declarations, *declaration) &&
		bm_hash_map_put(&reader->declaration_indices, key, reader->cached_declarations.count));
}

static bool get_inlined_declaration(struct unit_reader *reader, Dwarf_Die *die,
				    const struct bm_declaration *caller, struct bm_declaration *declaration)
{
	Dwarf_Attribute attribute;
	Dwarf_Die origin;

	if (!bm_dwarf_follow_ref(dwarf_attr(die, DW_AT_abstract_origin, &attribute), &origin))
		origin = *die;
	if (!get_origin_declaration(reader, &origin, BM_VARIANT_BASE, declaration))
		return false;
	return !declaration->is_unified ||
	       get_origin_declaration(reader, &origin,
				      bm_source_find_variant(die, &origin, declaration, caller), declaration);
}

/* GCC represents a fragment that it split from a function and inlined again as a call at line offset 0. A
 * deleting destructor's call to the complete destructor looks the same. */
static bool is_split_part(const struct bm_declaration *caller, const struct bm_declaration *callee,
			  uint64_t location)
{
	return !bm_source_get_offset(location) && callee->die == caller->die && !caller->is_deleting;
}

/* Adds a frame for die, a call inlined into *frame, and sets *frame to its index. */
static int push_inline_frame(struct unit_reader *reader, Dwarf_Die *die, uint32_t *frame)
{
	const struct inline_frame *parent = &reader->frames.items[*frame];
	struct bm_discriminator discriminator = bm_discriminator_decode(
		bm_dwarf_get_number(die, AT_DISCRIMINATOR), reader->stats->gcc, reader->input->encoding);
	uint64_t call_line = bm_dwarf_get_number(die, DW_AT_call_line);
	uint64_t location = get_location(reader, parent, call_line, discriminator);
	struct bm_declaration declaration;
	int rc = get_inlined_declaration(reader, die, &parent->declaration, &declaration)
			 ? bm_unit_read_ranges(&reader->unit, die, &reader->ranges)
			 : -ENOMEM;

	if (rc || !declaration.name ||
	    (reader->stats->gcc && is_split_part(&parent->declaration, &declaration, location)))
		return rc;
	/* GCC emits no line for the body of a coroutine. Its line offsets are relative to the line of its
	 * call. */
	if (!declaration.line && reader->stats->gcc && !bm_source_get_offset(location))
		declaration.line = call_line;
	if (!add_frame(reader, *frame, location, declaration, bm_hash_u64(parent->copy + discriminator.copy)))
		return -ENOMEM;
	*frame = (uint32_t)reader->frames.count - 1;
	reader->frames.items[*frame].call_line = (uint32_t)call_line;
	bm_vec_each(range, &reader->ranges)
		if (!bm_vec_push(&reader->frame_ranges,
				 (struct frame_range){ range->start, range->end, *frame }))
			return -ENOMEM;
	return 0;
}

/* Visits die, which it must not modify. Sets *end to the byte after the last descendant of die if it
 * traversed them, and otherwise leaves it NULL. With *end the traversal of a deep tree takes linear time. */
typedef int die_visitor(struct unit_reader *reader, Dwarf_Die *die, uint32_t frame, unsigned depth,
			uint8_t **end);

/* Like dwarf_siblingof(), in constant time if subtree_end, the byte after the descendants of die, is not
 * NULL. libdw has no API for this. It relies on a Dwarf_Die being fully described by addr and cu, with abbrev
 * looked up lazily, and on next->addr pointing at the null DIE when the result is 1, as libdw leaves it. */
static int find_sibling(const struct unit_reader *reader, Dwarf_Die *die, uint8_t *subtree_end,
			Dwarf_Die *next)
{
	*next = (Dwarf_Die){ .addr = subtree_end, .cu = die->cu };
	return !subtree_end || subtree_end >= reader->end ? dwarf_siblingof(die, next) : !*subtree_end;
}

static int visit_children(struct unit_reader *reader, Dwarf_Die *parent, die_visitor *visit, uint32_t frame,
			  unsigned depth, uint8_t **end)
{
	Dwarf_Die child, next;
	int status = depth < BM_SOURCE_DEPTH_MAX ? dwarf_child(parent, &child) : -1;

	for (next.addr = nullptr; !status; child = next) {
		uint8_t *subtree_end = nullptr;
		int rc = visit(reader, &child, frame, depth + 1, &subtree_end);

		if (rc)
			return rc;
		status = find_sibling(reader, &child, subtree_end, &next);
	}
	*end = status > 0 && next.addr ? (uint8_t *)next.addr + 1 : nullptr;
	return status < 0 ? -EBADMSG : 0;
}

static int visit_scope(struct unit_reader *reader, Dwarf_Die *die, uint32_t frame, unsigned depth,
		       uint8_t **end)
{
	int tag = dwarf_tag(die);

	if (tag != DW_TAG_inlined_subroutine && tag != DW_TAG_lexical_block && tag != DW_TAG_try_block &&
	    tag != DW_TAG_catch_block)
		return 0;

	int rc = tag == DW_TAG_inlined_subroutine ? push_inline_frame(reader, die, &frame) : 0;

	return rc ?: visit_children(reader, die, visit_scope, frame, depth, end);
}

/* Sets reader->parts to the ranges of the function die if it belongs to this unit, has counts and was not
 * visited before; otherwise empties it. Adds its weight to *weight. Returns 0 or -errno. */
static int select_function(struct unit_reader *reader, Dwarf_Die *die, uint64_t *weight)
{
	const struct bm_source_input *input = reader->input;
	int rc = bm_unit_read_ranges(&reader->unit, die, &reader->parts);
	uint64_t start = !rc && reader->parts.count ? reader->parts.items->start : 0;
	const struct bm_unit_range *range = start ? bm_units_find(&input->units, start) : nullptr;
	bool has_counts = false;

	for (size_t i = 0; range && range->unit == reader->stats->offset && i < reader->parts.count; i++) {
		struct bm_pc_range *part = &reader->parts.items[i];
		uint64_t size = part->end - part->start;

		part->end = part->start + bm_elf_get_bytes(input->units.binary, part->start, size).remaining;
		has_counts |= bm_source_has_counts(input, part->start, part->end);
		bm_add_count(weight, bm_source_get_weight(input, part->start, part->end));
	}
	if (!has_counts || bm_hash_map_get(&reader->visited, start))
		reader->parts.count = 0;
	return reader->parts.count && !bm_hash_map_put(&reader->visited, start, 1) ? -ENOMEM : rc;
}

static int read_instance(struct unit_reader *reader, Dwarf_Die *die, struct bm_declaration declaration,
			 const char *symbol, bool is_alias, unsigned depth, uint8_t **end)
{
	reader->frames.count = reader->frame_ranges.count = 0;
	if (!add_frame(reader, 0, 0, declaration, reader->parts.items->start))
		return -ENOMEM;

	int rc = visit_children(reader, die, visit_scope, 0, depth, end);

	if (!rc && !bm_source_count_function(reader, bm_source_is_entry(symbol), is_alias))
		return -ENOMEM;
	return rc;
}

/* Of identical functions that the compiler or linker folded, only the symbols remain. Their samples are
 * indistinguishable, so each alias gets all of them. */
static int read_aliases(struct unit_reader *reader, Dwarf_Die *die, struct bm_declaration declaration,
			unsigned depth, uint8_t **end)
{
	const bm_symbols *symbols = &reader->input->counts.traces.functions.symbols;
	uint64_t start = reader->parts.items->start;
	size_t first = bm_vec_rank(symbols, address, start), last = first;
	struct bm_hash_map seen = {};

	while (last < symbols->count && symbols->items[last].address == start &&
	       symbols->items[last].type == STT_FUNC)
		last++;
	if (last - first < 2 || reader->input->locates_code || reader->input->maps_code)
		return 0;

	int rc = bm_hash_map_put(&seen, declaration.name, 1) ? 0 : -ENOMEM;

	for (size_t i = first; !rc && i < last; i++) {
		const char *symbol = symbols->items[i].name;

		if (!bm_declaration_set_alias(&reader->context, symbol, &declaration))
			rc = -ENOMEM;
		else if (declaration.name && !bm_hash_map_get(&seen, declaration.name))
			rc = bm_hash_map_put(&seen, declaration.name, 1)
				     ? read_instance(reader, die, declaration, symbol, true, depth, end)
				     : -ENOMEM;
	}
	bm_hash_map_free(&seen);
	return rc;
}

static int read_function(struct unit_reader *reader, Dwarf_Die *die, unsigned depth, uint8_t **end)
{
	struct bm_declaration declaration;
	uint64_t weight = 0;
	int rc = select_function(reader, die, &weight);

	if (rc || !reader->parts.count)
		return rc;

	uint64_t start = reader->parts.items->start;
	const struct bm_function *function =
		bm_functions_find(&reader->input->counts.traces.functions, nullptr, start);
	const char *symbol = function && function->start == start ? function->name : nullptr;

	reader->keeps_zeros = weight && (reader->input->dialect == BM_SOURCE_FOR_LLVM ||
					 reader->input->counts.ranges.count);
	if (!bm_declaration_read(&reader->context, die, symbol, BM_VARIANT_UNIFIED, &declaration))
		return -ENOMEM;
	/* GCC emits no line for a function that it generates, such as an OpenMP region. */
	if (!declaration.line && reader->stats->gcc)
		declaration.line = bm_source_find_first_line(reader, start);
	if (!declaration.name)
		return 0;
	if (!declaration.line)
		bm_add_count(&reader->stats->without_line, weight);
	return read_instance(reader, die, declaration, symbol, false, depth, end)
		       ?: read_aliases(reader, die, declaration, depth, end);
}

/* Types and functions make up most of a unit and seldom contain functions, so they are searched only in a
 * second pass, if counts remain unattributed. */
static int visit_declaration(struct unit_reader *reader, Dwarf_Die *die, uint32_t frame, unsigned depth,
			     uint8_t **end)
{
	int tag = dwarf_tag(die);
	int rc = tag == DW_TAG_subprogram ? read_function(reader, die, depth, end) : tag > 0 ? 0 : -EBADMSG;

	if (rc || (tag != DW_TAG_namespace && tag != DW_TAG_module && !reader->searches_types))
		return rc;
	return visit_children(reader, die, visit_declaration, frame, depth, end);
}

static int read_unit(struct unit_reader *reader)
{
	Dwarf_Die *root = &reader->unit.root;
	uint8_t *end;
	Dwarf_Off next;
	int rc = bm_unit_read_lines(&reader->unit, &reader->input->units, &reader->result->lines);

	if (rc)
		return rc;
	reader->stats->line_row_count = reader->result->lines.rows.count;
	if (dwarf_nextcu(dwarf_cu_getdwarf(root->cu), dwarf_dieoffset(root) - dwarf_cuoffset(root), &next,
			 nullptr, nullptr, nullptr, nullptr))
		return -EBADMSG;
	reader->end = (uint8_t *)root->addr + (next - dwarf_dieoffset(root));
	reader->stats->gcc = bm_source_parse_gcc_version(bm_dwarf_get_string(root, DW_AT_producer));
	reader->context = (struct bm_name_context){ reader->result, &reader->unit,
						    reader->input->dialect == BM_SOURCE_FOR_GCC,
						    reader->stats->gcc >= reader->input->min_file_gcc };
	rc = visit_children(reader, root, visit_declaration, 0, 0, &end);
	reader->searches_types = reader->stats->attributed < reader->stats->weight;
	return !rc && reader->searches_types ? visit_children(reader, root, visit_declaration, 0, 0, &end)
					     : rc;
}

int bm_source_read_unit(struct bm_thread_result *result, const struct bm_source_input *input, Dwarf *dwarf,
			struct bm_unit_stats *stats, struct bm_error *err)
{
	struct unit_reader reader = { .result = result, .input = input, .stats = stats };
	struct bm_thread_result original = *result;
	int rc = bm_unit_open(&reader.unit, &input->units, dwarf, stats->offset, err);

	dwarf_errno(); /* Clears the error of a previous unit. */
	if (!rc && (rc = read_unit(&reader))) {
		const char *cause = dwarf_errmsg(0) ?: "its DIEs are corrupt or nested too deeply";

		bm_error_set(err, "%s", rc == -ENOMEM ? "out of memory" : cause);
	}
	if (rc && reader.unit.root.addr && dwarf_diename(&reader.unit.root))
		bm_error_set(err, "%s: %s", dwarf_diename(&reader.unit.root), err->message);
	for (size_t i = 0; rc && i < BM_RESULT_TABLES; i++)
		result->tables[i].count = original.tables[i].count;
	stats->attributed = rc ? 0 : stats->attributed;
	bm_unit_close(&reader.unit);
	bm_hash_map_free(&reader.visited);
	bm_hash_map_free(&reader.declaration_indices);
	bm_hash_map_free(&reader.line_indices);
	bm_vec_free(&reader.cached_declarations);
	bm_vec_free(&reader.ranges);
	bm_call_path_finder_free(&reader.path_finder);
	bm_vec_free(&reader.parts);
	bm_vec_free(&reader.frames);
	bm_vec_free(&reader.frame_ranges);
	bm_vec_free(&reader.frame_map);
	return rc;
}
