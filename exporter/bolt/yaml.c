/* BOLT's YAML profile: counts by function and block index. The hashes by which BOLT matches a profile to
 * changed code depend on LLVM's opcode tables, so they are copied from the address translation note. A
 * function that has no table is written without them, with its blocks numbered as BOLT numbers them. BOLT 19
 * rejects unknown keys, so later ones, such as "extern", are omitted. */

#include "exporter/bolt/basic_blocks.h"
#include "exporter/bolt/bolt_profile.h"
#include "exporter/disasm/jump_targets.h"
#include "exporter/profile/format.h"
#include "exporter/profile/parallel_writer.h"

#include <ctype.h>
#include <inttypes.h>

constexpr size_t FUNCTIONS_PER_PART = 16;
/* BOLT requires a block hash to be nonzero. This one has no opcode bits, so it matches no block. */
constexpr uint64_t UNKNOWN_BLOCK_HASH = UINT64_C(1) << 63;

struct yaml_writer {
	struct bm_bolt_profile profile;
	BM_VEC(const struct bm_bolt_edge *) edges;
	/* View order: function ID, offset, and index in edges. */
	struct bm_rows outgoing, incoming;
	struct bm_rows
		tables; /* view order: address of the hot fragment, 0, and index in the note's tables */
	BM_VEC(const struct bm_function *) functions; /* those with an edge, by address */
};

struct yaml_block {
	uint64_t offset, hash;
	uint64_t count; /* of entries from other functions, or of IP samples */
	uint32_t index;
};

/* The state of one thread while it writes one function. */
struct yaml_function {
	const struct yaml_writer *writer;
	const struct bm_function *function;
	const struct bm_bat_table *table; /* or NULL */
	BM_VEC(struct yaml_block) blocks; /* by offset */
	struct bm_bolt_blocks decoded_blocks;
	/* Of the current block. View edge: successors by block index in to; calls by offset in from, callee
	 * ID in to and entry point in kind. */
	struct bm_rows successors, calls;
	FILE *out;
};

/* Returns 0 for an unknown function. */
static uint64_t get_function_id(const struct yaml_writer *writer, const struct bm_function *function)
{
	return function ? (uint64_t)(function - writer->profile.disasm.functions.items) + 1 : 0;
}

static bool is_call(const struct bm_bolt_edge *edge)
{
	return edge->source.function != edge->target.function || edge->is_recursive_call;
}

static struct bm_rows find_rows(const struct bm_rows *rows, uint64_t key)
{
	return bm_rows_find_range(rows, key, key + 1);
}

/* Fills writer, apart from its profile. Returns false if out of memory. */
static bool index_edges(struct yaml_writer *writer)
{
	const struct bm_bolt_profile *profile = &writer->profile;
	size_t edge_count = profile->stats.line_count;

	if (!bm_vec_reserve(&writer->edges, edge_count) || !bm_rows_init(&writer->outgoing, edge_count) ||
	    !bm_rows_init(&writer->incoming, edge_count) ||
	    !bm_rows_init(&writer->tables, profile->bat.tables.count))
		return false;
	for (size_t i = 0; i < profile->part_count; i++) {
		bm_vec_each(edge, &profile->parts[i].edges) {
			size_t index = writer->edges.count++;

			writer->edges.items[index] = edge;
			bm_append_row(&writer->outgoing,
				      .order = { get_function_id(writer, edge->source.function),
						 edge->source.offset, index });
			if (is_call(edge))
				bm_append_row(&writer->incoming,
					      .order = { get_function_id(writer, edge->target.function),
							 edge->target.offset, index });
		}
	}
	for (size_t i = 0; i < profile->bat.tables.count; i++)
		bm_append_row(&writer->tables, .order = { profile->bat.tables.items[i].hot_address, 0, i });
	bm_rows_combine(&writer->outgoing, profile->binary->threads);
	bm_rows_combine(&writer->incoming, profile->binary->threads);
	bm_rows_combine(&writer->tables, 1);
	bm_vec_each(function, &profile->disasm.functions) {
		uint64_t id = get_function_id(writer, function);

		if ((find_rows(&writer->outgoing, id).count || find_rows(&writer->incoming, id).count) &&
		    !bm_vec_push(&writer->functions, function))
			return false;
	}
	return true;
}

/* Decodes the functions that are only the target of an edge, so that their blocks can be counted. */
static int decode_callees(struct yaml_writer *writer, struct bm_error *err)
{
	struct bm_disasm *disasm = &writer->profile.disasm;
	bool has_new_request = false;

	bm_vec_each(function, &writer->functions) {
		struct bm_function_body *body = bm_disasm_get_body(disasm, *function);

		if (!body->is_requested && !(*function)->is_stub &&
		    !bm_bat_find_table(&writer->profile.bat, (*function)->start))
			body->is_requested = has_new_request = true;
	}
	return has_new_request ? bm_disasm_find_jump_targets(disasm, writer->profile.binary->threads, err)
			       : 0;
}

static int compare_by_offset(const void *left, const void *right)
{
	return bm_compare_u64(((const struct yaml_block *)left)->offset,
			      ((const struct yaml_block *)right)->offset);
}

/* Lists the input blocks in the tables of all fragments. Returns false if out of memory. */
static bool list_table_blocks(struct yaml_function *state)
{
	const struct bm_bat *bat = &state->writer->profile.bat;
	struct bm_rows tables = find_rows(&state->writer->tables, state->function->start);
	size_t unique_count = 0;

	bm_vec_each(row, &tables) {
		const struct bm_bat_table *table = &bat->tables.items[row->order.index];

		for (size_t i = 0; i < table->entry_count; i++) {
			const struct bm_bat_entry *entry = &bat->entries.items[table->first_entry + i];

			if (entry->block_hash && entry->block_index < state->table->block_count &&
			    !bm_vec_push(&state->blocks,
					 (struct yaml_block){ entry->input_offset, entry->block_hash,
							      .index = entry->block_index }))
				return false;
		}
	}
	/* A block that BOLT duplicated has several entries. */
	bm_vec_sort(&state->blocks, compare_by_offset);
	bm_vec_each(block, &state->blocks)
		if (!unique_count || block->offset != state->blocks.items[unique_count - 1].offset)
			state->blocks.items[unique_count++] = *block;
	state->blocks.count = unique_count;
	return true;
}

/* Lists the blocks of a function without a table; none if it is undecodable. Returns false if out of memory.
 */
static bool list_decoded_blocks(struct yaml_function *state)
{
	const struct bm_disasm *disasm = &state->writer->profile.disasm;

	if (!bm_disasm_get_body(disasm, state->function)->byte_flags)
		return true;
	if (!bm_bolt_blocks_build(&state->decoded_blocks, disasm, state->function))
		return false;
	for (uint32_t i = 0; i + 1 < state->decoded_blocks.count; i++)
		if (!bm_vec_push(&state->blocks, (struct yaml_block){ state->decoded_blocks.items[i].start -
									      state->function->start,
								      UNKNOWN_BLOCK_HASH, .index = i }))
			return false;
	return true;
}

/* Returns the block that starts at offset, or NULL. */
static struct yaml_block *find_block_at(const struct yaml_function *state, uint64_t offset)
{
	size_t index = bm_vec_rank(&state->blocks, offset, offset);

	return index < state->blocks.count && state->blocks.items[index].offset == offset
		       ? &state->blocks.items[index]
		       : nullptr;
}

/* Returns the number, from 1, of the secondary entry point at target, or else 0. */
static uint64_t get_entry_point(const struct bm_bat *bat, struct bm_bolt_location target)
{
	const struct bm_bat_table *table =
		target.offset ? bm_bat_find_table(bat, target.function->start) : nullptr;

	for (uint32_t i = 0; table && i < table->secondary_count; i++)
		if (bat->secondary_offsets.items[table->first_secondary + i] == target.offset)
			return i + 1;
	return 0;
}

/* Adds edge, whose source is in block, to the block's samples, calls or successors. */
static void add_edge(struct yaml_function *state, struct yaml_block *block, const struct bm_bolt_edge *edge)
{
	const struct yaml_writer *writer = state->writer;

	if (writer->profile.counts.samples.count) {
		bm_add_count(&block->count, edge->count);
	} else if (!is_call(edge)) {
		const struct yaml_block *successor = find_block_at(state, edge->target.offset);

		if (successor)
			bm_append_row(&state->successors, .edge = { 0, successor->index, 0 },
				      .count = edge->count, .mispredictions = edge->mispredictions);
	} else if (!edge->has_approximate_source) {
		/* BOLT rejects the function unless a call instruction is at exactly this offset. */
		bm_append_row(&state->calls,
			      .edge = { edge->source.offset - block->offset,
					get_function_id(writer, edge->target.function),
					get_entry_point(&writer->profile.bat, edge->target) },
			      .count = edge->count, .mispredictions = edge->mispredictions);
	}
}

/* Writes ", KEY: COUNT" unless count is 0. */
static void write_count(const char *key, uint64_t count, FILE *out)
{
	if (count)
		fprintf(out, ", %s: %" PRIu64, key, MIN(count, INT64_MAX));
}

static void write_edges(struct bm_rows *rows, bool is_call_list, FILE *out)
{
	bm_rows_combine(rows, 1);
	bm_vec_each(row, rows) {
		fputs(row > rows->items ? ", { " : is_call_list ? ", calls: [ { " : ", succ: [ { ", out);
		if (is_call_list)
			fprintf(out, "off: 0x%" PRIx64 ", ", row->edge.from);
		fprintf(out, "%s: %" PRIu64 ", cnt: %" PRIu64, is_call_list ? "fid" : "bid", row->edge.to,
			MIN(row->count, INT64_MAX));
		write_count("disc", row->edge.kind, out);
		write_count("mis", row->mispredictions, out);
		fputs(" }", out);
	}
	if (rows->count)
		fputs(" ]", out);
	rows->count = 0;
}

/* Writes the blocks that have a count. outgoing has the function's edges. */
static void write_blocks(struct yaml_function *state, struct bm_rows outgoing)
{
	const struct yaml_writer *writer = state->writer;
	const char *header = "    blocks:\n";
	size_t next = 0;

	bm_vec_each(block, &state->blocks) {
		uint64_t end =
			block + 1 < state->blocks.items + state->blocks.count ? block[1].offset : UINT64_MAX;

		for (; next < outgoing.count && outgoing.items[next].order.secondary < end; next++)
			if (outgoing.items[next].order.secondary >= block->offset)
				add_edge(state, block, writer->edges.items[outgoing.items[next].order.index]);
		if (!block->count && !state->calls.count && !state->successors.count)
			continue;
		fprintf(state->out, "%s      - { bid: %" PRIu32 ", insns: 0, hash: 0x%" PRIX64, header,
			block->index, block->hash);
		header = "";
		write_count(writer->profile.counts.samples.count ? "events" : "exec", block->count,
			    state->out);
		write_edges(&state->calls, true, state->out);
		write_edges(&state->successors, false, state->out);
		fputs(" }\n", state->out);
	}
}

/* Writes text as a double-quoted scalar and ends the line. With is_escaped, each backslash in text quotes the
 * next character. */
static void write_string(const char *text, bool is_escaped, FILE *out)
{
	fputc('"', out);
	for (; *text; text++) {
		text += is_escaped && *text == '\\';
		if (*text == '"' || *text == '\\' || iscntrl((unsigned char)*text))
			fprintf(out, "\\x%02x", *text);
		else
			fputc_unlocked(*text, out);
	}
	fputs("\"\n", out);
}

static bool write_function(struct yaml_function *state)
{
	const struct yaml_writer *writer = state->writer;
	const char *name = bm_bolt_get_function_name(&writer->profile.names, state->function);
	uint64_t id = get_function_id(writer, state->function), entry_count = 0;
	struct bm_rows outgoing = find_rows(&writer->outgoing, id),
		       incoming = find_rows(&writer->incoming, id);

	state->table = bm_bat_find_table(&writer->profile.bat, state->function->start);
	state->blocks.count = 0;
	if (!name || !(state->table ? list_table_blocks(state) : list_decoded_blocks(state)) ||
	    !bm_rows_reserve(&state->successors, outgoing.count) ||
	    !bm_rows_reserve(&state->calls, outgoing.count))
		return false;
	bm_vec_each(row, &incoming) {
		const struct bm_bolt_edge *edge = writer->edges.items[row->order.index];
		struct yaml_block *block = find_block_at(state, edge->target.offset);

		if (block)
			bm_add_count(&block->count, edge->count);
		if (!edge->target.offset)
			bm_add_count(&entry_count, edge->count);
	}
	fputs("  - name: ", state->out);
	write_string(name, true, state->out);
	fprintf(state->out,
		"    fid: %" PRIu64 "\n    hash: 0x%" PRIX64 "\n    exec: %" PRIu64 "\n    nblocks: %zu\n",
		id, state->table ? state->table->function_hash : 0, MIN(entry_count, INT64_MAX),
		state->table ? state->table->block_count : state->blocks.count);
	write_blocks(state, outgoing);
	return true;
}

static bool write_part(void *context, size_t index, FILE *out)
{
	const struct yaml_writer *writer = context;
	struct yaml_function state = { .writer = writer, .out = out };
	size_t end = MIN((index + 1) * FUNCTIONS_PER_PART, writer->functions.count);
	bool ok = true;

	for (size_t i = index * FUNCTIONS_PER_PART; ok && i < end; i++) {
		state.function = writer->functions.items[i];
		ok = write_function(&state);
	}
	bm_vec_free(&state.blocks);
	bm_vec_free(&state.decoded_blocks);
	bm_rows_free(&state.successors);
	bm_rows_free(&state.calls);
	return ok;
}

static void write_header(const struct bm_bolt_profile *profile, FILE *out)
{
	const char *event = profile->binary->profile->event;

	fputs("---\nheader:\n  profile-version: 1\n  binary-name: ", out);
	write_string(basename(profile->binary->file->path), false, out);
	fprintf(out, "  profile-flags: [ %s ]\n  profile-origin: branchmill\n",
		profile->counts.samples.count ? "sample" : "lbr");
	/* BOLT takes a comma for a list of events, which it rejects. */
	fputs("  profile-events: \"", out);
	for (; *event; event++)
		fputc(isalnum((unsigned char)*event) || strchr("-:./=", *event) ? *event : '_', out);
	fputs("\"\n  dfs-order: false\n  hash-func: xxh3\nfunctions:\n", out);
}

/* Without the option that the warning names, BOLT would count these functions as stale. */
static void warn_if_unhashed(const struct yaml_writer *writer)
{
	const struct bm_bolt_profile *profile = &writer->profile;
	double total = 0, unhashed = 0;
	size_t function_count = 0;

	bm_vec_each(function, &writer->functions) {
		bool is_unhashed =
			!(*function)->is_stub && !bm_bat_find_table(&profile->bat, (*function)->start);
		struct bm_rows rows = find_rows(&writer->outgoing, get_function_id(writer, *function));

		function_count += is_unhashed;
		bm_vec_each(row, &rows) {
			double count = (double)writer->edges.items[row->order.index]->count;

			total += count;
			unhashed += is_unhashed ? count : 0;
		}
	}
	if (!profile->bat.tables.count)
		bm_warn(profile->binary->logger,
			"%s has no " BM_BAT_SECTION
			", so the YAML profile has no hashes, and llvm-bolt uses it only for this build "
			"and with -profile-ignore-hash; -f bolt-fdata needs no such option",
			profile->binary->file->path);
	else if (function_count)
		bm_warn(profile->binary->logger,
			"%s: %zu functions with %.2f%% of the counts have no hashes, because BOLT did not rewrite them; llvm-bolt "
			"uses their counts only with -profile-ignore-hash, and -lite=0 makes it rewrite every function",
			profile->binary->file->path, function_count, total ? 100 * unhashed / total : 0);
}

int bm_bolt_yaml_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct yaml_writer writer = {};
	int rc = bm_bolt_profile_read(&writer.profile, binary, err);

	if (rc)
		return rc;
	rc = index_edges(&writer) ? decode_callees(&writer, err) : bm_fail_memory(err);
	if (!rc) {
		write_header(&writer.profile, *out);
		rc = bm_emit_parts(howmany(writer.functions.count, FUNCTIONS_PER_PART), write_part, &writer,
				   binary->threads, *out, err);
		fputs("...\n", *out);
	}
	if (!rc) {
		warn_if_unhashed(&writer);
		bm_mismatch_log_stats(&writer.profile.stats, binary);
	}
	bm_vec_free(&writer.edges);
	bm_vec_free(&writer.functions);
	bm_rows_free(&writer.outgoing);
	bm_rows_free(&writer.incoming);
	bm_rows_free(&writer.tables);
	bm_bolt_profile_free(&writer.profile);
	return rc;
}
