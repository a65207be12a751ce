#include "exporter/mapping/row_translation.h"

#include "common/hash_map.h"
#include "common/parallel.h"

/* The counts of a target function, for connecting it to its callers. */
struct entry_balance {
	uint64_t expected_count, call_count;
	bool has_counts;
};

struct trace_writer {
	const struct bm_row_translation *input;
	struct bm_table_writer *table;
	struct entry_balance *balances; /* one for each fragment of the target */
};

struct bm_translated_address bm_address_translate(const struct bm_row_translation *input, uint64_t address)
{
	const struct bm_build *profiled = input->builds[BM_PROFILED], *target = input->builds[BM_TARGET];
	struct bm_translated_address result = { bm_is_internal(address) ? BM_ADDRESS_EXTERNAL : address, 1,
						.is_changed = bm_is_internal(address) };
	uint32_t index = result.is_changed ? bm_build_find_fragment(profiled, address) : BM_NO_INDEX;

	if (index == BM_NO_INDEX)
		return result;

	uint32_t function = profiled->fragments[index].function, pair = profiled->fragments[function].pair;
	uint64_t offset = address - bm_build_get_fragment(profiled, index)->start;

	result.is_entry = index == function && !offset;
	result.is_changed = !profiled->fragments[function].is_identical;
	result.share = input->shares[function];
	if (pair == BM_NO_INDEX || (result.is_changed && !result.is_entry))
		return result;
	for (uint32_t i = 0; i < profiled->fragments[index].ordinal; i++)
		pair = target->fragments[pair].next;
	result.address = bm_build_get_fragment(target, pair)->start + offset;
	return result;
}

static struct entry_balance *find_balance(const struct trace_writer *writer, uint64_t address, bool *is_entry)
{
	const struct bm_build *build = writer->input->builds[BM_TARGET];
	uint32_t function = bm_is_internal(address) ? bm_build_find_function(build, address) : BM_NO_INDEX;

	*is_entry = function != BM_NO_INDEX && bm_build_get_fragment(build, function)->start == address;
	return function == BM_NO_INDEX ? nullptr : &writer->balances[function];
}

/* An entry count alone would mark the rest of a function cold, so a call to a function without counts gets an
 * external target. */
static void write_trace(const struct trace_writer *writer, struct bm_row row, double scale)
{
	const bm_address_mappings *mappings = &writer->input->target->code_mappings;
	bool is_entry = false, is_range = bm_is_internal(row.trace.range_end);
	struct entry_balance *balance =
		bm_is_branch(&row) ? find_balance(writer, row.trace.target, &is_entry) : nullptr;

	row.count = bm_scale_count(row.count, scale);
	row.mispredictions = bm_scale_count(row.mispredictions, scale);
	if (is_entry && balance->has_counts)
		bm_add_count(&balance->call_count, row.count);
	else if (is_entry)
		row.trace.target = BM_ADDRESS_EXTERNAL;
	if (!(row.count | row.mispredictions) ||
	    (!bm_is_internal(row.trace.source) && !bm_is_internal(row.trace.target)))
		return;
	row.trace.source = bm_get_location(mappings, row.trace.source);
	row.trace.target = bm_get_location(mappings, row.trace.target);
	row.trace.range_end = is_range ? bm_get_location(mappings, row.trace.range_end) : BM_LOCATION_NONE;
	bm_table_writer_add(writer->table, &row);
}

/* The mappings of changed functions provide their branches and ranges, so those parts of row are dropped. */
static void translate_trace(const struct trace_writer *writer, const struct bm_row *row)
{
	struct bm_translated_address source = bm_address_translate(writer->input, row->trace.source),
				     target = bm_address_translate(writer->input, row->trace.target);

	if (target.is_changed && !bm_is_internal(source.address))
		return;

	struct bm_translated_address end = bm_address_translate(writer->input, row->trace.range_end);
	struct bm_row result = { .trace = { source.address, target.address,
					    target.is_changed || end.is_changed ? BM_ADDRESS_EXTERNAL
										: end.address },
				 .count = row->count,
				 .mispredictions = row->mispredictions };

	if (source.is_changed) {
		if (target.is_entry && !bm_is_internal(result.trace.range_end))
			return;
		result.trace.source = target.is_entry ? BM_ORIGIN_NONE : BM_ADDRESS_EXTERNAL;
		result.mispredictions = 0;
	} else if (bm_is_internal(source.address) && source.share != target.share) {
		struct bm_row range = { .trace = { target.is_entry ? BM_ORIGIN_NONE : BM_ORIGIN_EXTERNAL,
						   target.address, result.trace.range_end },
					.count = row->count };

		if (bm_is_internal(range.trace.range_end))
			write_trace(writer, range, target.share);
		result.trace.range_end = BM_ADDRESS_EXTERNAL;
	}
	write_trace(writer, result, bm_is_internal(result.trace.source) ? source.share : target.share);
}

static void init_balances(const struct trace_writer *writer)
{
	const struct bm_row_translation *input = writer->input;
	const struct bm_build *profiled = input->builds[BM_PROFILED];
	bool is_entry;

	for (uint32_t i = 0; i < profiled->disasm.functions.count; i++) {
		if (!profiled->fragments[i].is_identical)
			continue;

		struct entry_balance *balance = &writer->balances[profiled->fragments[i].pair];

		balance->has_counts = true;
		bm_add_count(&balance->expected_count,
			     bm_scale_count(bm_build_count_entries(profiled, i), input->shares[i]));
	}
	for (const struct bm_function_mapping *mapping = input->mappings;
	     mapping < input->mappings + input->mapping_count; mapping++) {
		const struct bm_function *fragment = nullptr;

		bm_add_count(&writer->balances[profiled->fragments[mapping->root].pair].expected_count,
			     bm_scale_count(mapping->entry_count, input->shares[mapping->root]));
		bm_vec_each(row, &mapping->traces) {
			if (bm_is_internal(row->trace.range_end) &&
			    !bm_function_contains(fragment, row->trace.target)) {
				fragment = bm_disasm_find_function(&input->builds[BM_TARGET]->disasm, nullptr,
								   row->trace.target);
				find_balance(writer, row->trace.target, &is_entry)->has_counts = true;
			}
		}
	}
}

static void write_traces(const struct trace_writer *writer, const struct bm_rows *rows)
{
	const struct bm_row_translation *input = writer->input;
	const struct bm_build *target = input->builds[BM_TARGET];

	init_balances(writer);
	bm_vec_each(row, rows)
		translate_trace(writer, row);
	for (size_t i = 0; i < input->mapping_count; i++)
		bm_vec_each(row, &input->mappings[i].traces)
			write_trace(writer, *row, input->shares[input->mappings[i].root]);
	for (uint32_t i = 0; i < target->disasm.functions.count; i++) {
		const struct entry_balance *balance = &writer->balances[i];

		if (balance->expected_count > balance->call_count)
			write_trace(writer,
				    (struct bm_row){ .trace = { BM_ADDRESS_EXTERNAL,
								bm_build_get_fragment(target, i)->start,
								BM_ADDRESS_EXTERNAL },
						     .count = balance->expected_count - balance->call_count },
				    1);
	}
}

struct site_writer {
	const struct bm_row_translation *input;
	enum bm_table table;
	struct bm_table_writer *writer;
	struct bm_hash_map objects; /* from the name of a data symbol of the target to its address */
};

/* Returns the address at the same offset in the target's symbol of the same name, or BM_ADDRESS_EXTERNAL. */
static uint64_t translate_data(const struct site_writer *writer, uint64_t address)
{
	const bm_symbols *symbols = writer->input->builds[BM_PROFILED]->disasm.symbols;
	size_t rank = bm_is_internal(address) ? bm_vec_rank(symbols, address, address + 1) : 0;
	const struct bm_symbol *symbol = rank ? &symbols->items[rank - 1] : nullptr;
	uint64_t start =
		symbol && address - symbol->address < symbol->size
			? bm_hash_map_get(&writer->objects,
					  bm_hash_base_name(symbol->name, BM_SUFFIXES_BUILD_SPECIFIC))
			: 0;

	return start ? start + (address - symbol->address) : BM_ADDRESS_EXTERNAL;
}

static void write_site(const struct site_writer *writer, const struct bm_row *row, uint64_t address,
		       double scale)
{
	const struct bm_binary_profile *target = writer->input->target;
	struct bm_row result = { .site.address = bm_get_location(&target->code_mappings, address),
				 .count = bm_scale_count(row->count, scale),
				 .extra = row->extra };

	if (writer->table == BM_ACCESSES)
		result.access.data =
			bm_get_location(&target->load_mappings, translate_data(writer, row->access.data));
	bm_table_writer_add(writer->writer, &result);
}

/* The outcome of a changed branch may be inverted, so BM_NOT_TAKEN is left to the ranges there. */
static void write_sites(const struct site_writer *writer, const struct bm_rows *rows)
{
	const struct bm_row_translation *input = writer->input;

	bm_vec_each(row, rows) {
		struct bm_translated_address site = bm_address_translate(input, row->site.address);

		if (!site.is_changed && bm_is_internal(site.address))
			write_site(writer, row, site.address, site.share);
	}
	for (size_t i = 0; writer->table != BM_NOT_TAKEN && i < input->mapping_count; i++) {
		bm_vec_each(site, &input->mappings[i].sites) {
			struct bm_rows samples = bm_rows_find_range(rows, site->profiled, site->profiled + 1);

			if (!site->profiled && writer->table == BM_IPS)
				write_site(writer, &(struct bm_row){ .count = 1 }, site->target, 1);
			bm_vec_each(row, &samples)
				write_site(writer, row, site->target,
					   site->scale * input->shares[input->mappings[i].root]);
		}
	}
}

static bool write_table(const struct bm_row_translation *input, enum bm_table table,
			const struct bm_rows *rows, struct bm_table_writer *output)
{
	const struct bm_disasm *target = &input->builds[BM_TARGET]->disasm;

	if (table == BM_TRACES) {
		struct trace_writer writer = {
			input, output, calloc(target->functions.count + 1, sizeof(struct entry_balance))
		};
		bool ok = writer.balances;

		if (ok)
			write_traces(&writer, rows);
		free(writer.balances);
		return ok;
	}

	struct site_writer writer = { input, table, .writer = output };
	bool ok = true;

	for (size_t i = 0; ok && table == BM_ACCESSES && i < target->symbols->count; i++) {
		const struct bm_symbol *symbol = &target->symbols->items[i];

		if (!symbol->is_in_code && symbol->address)
			ok = bm_hash_map_put(&writer.objects,
					     bm_hash_base_name(symbol->name, BM_SUFFIXES_BUILD_SPECIFIC),
					     symbol->address);
	}
	if (ok)
		write_sites(&writer, rows);
	bm_hash_map_free(&writer.objects);
	return ok;
}

static int translate_table(void *context, size_t table, struct bm_error *err)
{
	const struct bm_row_translation *input = context;
	struct bm_rows rows;
	int rc = bm_binary_read_rows(input->profiled, table, nullptr, nullptr, &rows, err);

	if (!rc && rows.count) {
		struct bm_table_writer *output =
			bm_table_writer_open(&input->output->tables[table], rows.count);
		bool ok = output && write_table(input, table, &rows, output);

		if ((output && !bm_table_writer_close(output)) || !ok)
			rc = bm_fail_memory(err);
	}
	bm_rows_free(&rows);
	return rc;
}

int bm_rows_translate(const struct bm_row_translation *translation, struct bm_error *err)
{
	static_assert(BM_WALK_ENDS == BM_ACCESSES + 1 && BM_TRACES == 0);
	return bm_parallel_try_for(translation->profiled->threads, BM_WALK_ENDS, translate_table,
				   (void *)translation, err);
}
