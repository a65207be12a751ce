/* The pprof format: IP samples with their call stacks and inlined frames, and for Go the weights of calls. */
#include "exporter/dwarf/sections.h"
#include "exporter/pprof/go_calls.h"
#include "exporter/profile/call_contexts.h"
#include "exporter/profile/format.h"
#include "exporter/source/profile_builder.h"

#define EXTERNAL_NAME "[other binary]"

struct pprof_writer {
	const struct bm_binary_profile *binary;
	struct bm_pprof_encoder encoder;
	struct bm_go_table go_table;
	struct bm_go_symbolizer symbolizer;
	struct bm_call_contexts contexts;
	struct bm_address_counts counts; /* only if calls are weighted by their frequency */
	/* View site: the addresses in stacks. extra is the location ID, and count is 1 for a Go wrapper. */
	struct bm_rows addresses;
	/* For each context: 1 if it has samples, and later the location ID of its call site, or 0 to omit it.
	 */
	uint64_t *context_locations;
};

/* Fills writer->addresses, and marks the contexts that have samples. Returns false if out of memory. */
static bool collect_addresses(struct pprof_writer *writer)
{
	const struct bm_call_contexts *contexts = &writer->contexts;
	uint64_t *is_used = writer->context_locations = calloc(contexts->nodes.count, sizeof(uint64_t));

	if (!is_used || !bm_rows_init(&writer->addresses, contexts->nodes.count + contexts->samples.count))
		return false;
	bm_vec_each(row, &contexts->samples) {
		is_used[row->context_sample.context] = true;
		bm_append_row(&writer->addresses, .key = { row->context_sample.address });
	}
	for (size_t i = contexts->nodes.count; --i;) {
		if (is_used[i]) {
			is_used[contexts->nodes.items[i].parent] = true;
			bm_append_row(&writer->addresses, .key = { contexts->nodes.items[i].call_site });
		}
	}
	bm_rows_combine(&writer->addresses, writer->binary->threads);
	return true;
}

/* Reads the DWARF frames of the addresses that the Go table does not cover. */
static int read_dwarf_frames(const struct pprof_writer *writer, const bm_functions *functions,
			     struct bm_source_profile *source, struct bm_error *err)
{
	struct bm_go_function function;
	struct bm_rows addresses;

	if (!bm_dwarf_find_file(writer->binary->file))
		return 0;
	if (!bm_rows_init(&addresses, writer->addresses.count))
		return bm_fail_memory(err);
	bm_vec_each(row, &writer->addresses)
		if (bm_is_internal(row->site.address) &&
		    !bm_go_table_find_function(&writer->go_table, row->site.address, &function))
			addresses.items[addresses.count++] = *row;

	int rc = addresses.count ? bm_source_find_frames(writer->binary, functions, &addresses, source, err)
				 : 0;

	bm_rows_free(&addresses);
	return rc;
}

/* Appends the frames of address from source or, if that has none, the function's symbol. Appends nothing if
 * there is no symbol either. Returns false if out of memory. */
static bool append_native_frames(const struct bm_source_profile *source, const bm_functions *functions,
				 uint64_t address, bm_pprof_frames *frames)
{
	if (!bm_is_internal(address))
		return bm_vec_push(frames, (struct bm_pprof_frame){ .name = EXTERNAL_NAME });

	struct bm_rows rows = source->names.count ? bm_rows_find_range(&source->frames, address, address + 1)
						  : (struct bm_rows){};

	bm_vec_each(row, &rows) {
		const struct bm_source_name *name = &source->names.items[row->frame.name];

		if (row->frame.depth == frames->count &&
		    !bm_vec_push(frames,
				 (struct bm_pprof_frame){ name->text, name->file, (uint32_t)row->count,
							  .start_line = (uint32_t)row->start_line }))
			return false;
	}

	const struct bm_function *function =
		rows.count ? nullptr : bm_functions_find(functions, nullptr, address);

	return !function || bm_vec_push(frames, (struct bm_pprof_frame){ .name = function->name });
}

static int write_locations(struct pprof_writer *writer, struct bm_error *err)
{
	struct bm_source_profile source = {};
	bm_functions functions = {};
	bm_pprof_frames frames = {};
	int rc = bm_functions_read(writer->binary->file, &functions, err)
			 ?: read_dwarf_frames(writer, &functions, &source, err);

	for (size_t i = 0; !rc && i < writer->addresses.count; i++) {
		struct bm_row *row = &writer->addresses.items[i];
		uint64_t address = row->site.address;

		frames.count = 0;
		rc = bm_go_symbolizer_read_stack(&writer->symbolizer, address, &frames, err);
		if (!rc && !frames.count && !append_native_frames(&source, &functions, address, &frames))
			rc = bm_fail_memory(err);
		row->count = frames.count && frames.items->is_wrapper;
		row->extra = bm_pprof_add_location(&writer->encoder, bm_is_internal(address) ? address : 0,
						   &frames);
	}
	bm_vec_free(&frames);
	bm_source_free(&source);
	bm_functions_free(&functions);
	return rc;
}

static const struct bm_row *find_address(const struct pprof_writer *writer, uint64_t address)
{
	return &writer->addresses.items[bm_vec_rank(&writer->addresses, site.address, address)];
}

/* Returns false if out of memory. */
static bool write_stacks(struct pprof_writer *writer)
{
	const struct bm_call_contexts *contexts = &writer->contexts;
	uint64_t *locations = writer->context_locations;
	BM_VEC(uint64_t) stack = {};
	bool ok = true;

	for (size_t i = 1; i < contexts->nodes.count; i++) {
		const struct bm_row *site =
			locations[i] ? find_address(writer, contexts->nodes.items[i].call_site) : nullptr;

		locations[i] = site && !site->count ? site->extra : 0;
	}
	for (size_t i = 0; ok && i < contexts->samples.count; i++) {
		const struct bm_row *row = &contexts->samples.items[i];

		stack.count = 0;
		ok = bm_vec_push(&stack, find_address(writer, row->context_sample.address)->extra);
		for (uint64_t node = row->context_sample.context; ok && node;
		     node = contexts->nodes.items[node].parent)
			ok = !locations[node] || bm_vec_push(&stack, locations[node]);
		/* Without branches, time is the only weight of a call, as in Go's own profiles. */
		bm_pprof_add_sample(&writer->encoder, stack.items, stack.count,
				    (struct bm_pprof_values){
					    row->count, writer->counts.branches.count ? 0 : row->count });
	}
	bm_vec_free(&stack);
	return ok;
}

static int read_input(struct pprof_writer *writer, struct bm_error *err)
{
	const struct bm_binary_profile *binary = writer->binary;
	const struct bm_elf *file = binary->file;
	int rc = bm_go_table_open(&writer->go_table, file->elf, file->path, err);

	if (rc)
		return -ENODATA;
	rc = bm_call_contexts_read_samples(binary, &writer->contexts, err);
	if (!rc && writer->go_table.function_count && binary->total.taken_branches)
		rc = bm_address_counts_read(binary, &writer->counts, err);
	if (!rc && !writer->contexts.samples.count && !writer->counts.branches.count)
		return bm_fail(err, -ENODATA, "%s: no IP samples, which a pprof profile consists of",
			       file->path);
	return rc || collect_addresses(writer) ? rc : bm_fail_memory(err);
}

int bm_pprof_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct pprof_writer writer = {
		.binary = binary, .symbolizer = { .table = &writer.go_table, .path = binary->file->path }
	};
	int rc = read_input(&writer, err);

	if (!rc) {
		bm_pprof_start(&writer.encoder, binary->file, binary->profile->event,
			       writer.go_table.function_count, *out);
		rc = write_locations(&writer, err);
		if (!rc && !write_stacks(&writer))
			rc = bm_fail_memory(err);
		if (!rc && writer.counts.branches.count)
			rc = bm_go_calls_write(&writer.counts, binary->threads, &writer.symbolizer,
					       &writer.encoder, err);
		if (!bm_pprof_finish(&writer.encoder, binary->matches->items->binary->path) && !rc)
			rc = bm_fail_memory(err);
	}
	free(writer.context_locations);
	bm_rows_free(&writer.addresses);
	bm_address_counts_free(&writer.counts);
	bm_call_contexts_free(&writer.contexts);
	bm_go_symbolizer_free(&writer.symbolizer);
	return rc;
}
