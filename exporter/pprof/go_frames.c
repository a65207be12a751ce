#include "exporter/pprof/go_frames.h"

#include "common/error.h"
#include "common/util.h"

#include <inttypes.h>

static int fail_damaged(const struct bm_go_symbolizer *symbolizer, const char *part, struct bm_error *err)
{
	return bm_fail(err, -ENODATA,
		       "%s: .gopclntab is damaged: the %s of %.200s at 0x%" PRIx64 " is invalid",
		       symbolizer->path, part, symbolizer->function.name, symbolizer->function.start);
}

static int decode_table(const struct bm_go_symbolizer *symbolizer, uint32_t offset, const char *table_name,
			bm_go_value_ranges *ranges, struct bm_error *err)
{
	struct bm_go_pc_reader reader =
		bm_go_pc_reader_make(symbolizer->table, &symbolizer->function, offset);

	for (ranges->count = 0; bm_go_pc_reader_advance(&reader);)
		if (!bm_vec_push(ranges, (struct bm_go_value_range){ reader.end, reader.value }))
			return bm_fail_memory(err);
	return reader.bytes.overrun ? fail_damaged(symbolizer, table_name, err) : 0;
}

/* Returns -1 if ranges has no value for address. */
static int32_t find_value(const bm_go_value_ranges *ranges, uint64_t address)
{
	size_t index = bm_vec_rank(ranges, end, address + 1);

	return index < ranges->count ? ranges->items[index].value : -1;
}

static bool is_wrapper(const struct bm_go_table *table, uint8_t function_id)
{
	return function_id && function_id == table->wrapper_id;
}

void bm_go_symbolizer_free(struct bm_go_symbolizer *symbolizer)
{
	bm_vec_free(&symbolizer->lines);
	bm_vec_free(&symbolizer->files);
	bm_vec_free(&symbolizer->inline_indices);
}

int bm_go_symbolizer_seek(struct bm_go_symbolizer *symbolizer, uint64_t address, struct bm_error *err)
{
	struct bm_go_function function;

	if (symbolizer->function.start <= address && address < symbolizer->function.end)
		return 0;
	if (!bm_go_table_find_function(symbolizer->table, address, &function))
		return -ENOENT;
	symbolizer->function = function;

	int rc = decode_table(symbolizer, function.line_table, "line table", &symbolizer->lines, err);

	rc = rc ?: decode_table(symbolizer, function.file_table, "file table", &symbolizer->files, err);
	rc = rc
		     ?: decode_table(symbolizer, function.inline_table, "table of inlined code",
				     &symbolizer->inline_indices, err);
	if (rc)
		symbolizer->function = (struct bm_go_function){};
	return rc;
}

int32_t bm_go_symbolizer_get_inline_index(const struct bm_go_symbolizer *symbolizer, uint64_t address)
{
	return find_value(&symbolizer->inline_indices, address);
}

int bm_go_symbolizer_get_frame(const struct bm_go_symbolizer *symbolizer, uint64_t address,
			       struct bm_pprof_frame *frame, uint64_t *call_address, struct bm_error *err)
{
	const struct bm_go_table *table = symbolizer->table;
	const struct bm_go_function *function = &symbolizer->function;
	struct bm_go_inlined_call call = { function->name, 0, function->start_line, function->id };
	int32_t index = bm_go_symbolizer_get_inline_index(symbolizer, address),
		line = find_value(&symbolizer->lines, address);

	/* In the tree, a caller precedes the calls that were inlined into it. */
	if (index >= 0 && (!bm_go_table_read_call(table, function, (uint32_t)index, &call) ||
			   bm_go_symbolizer_get_inline_index(symbolizer, call.call_address) >= index))
		return fail_damaged(symbolizer, "inline tree", err);
	*frame = (struct bm_pprof_frame){
		.name = call.name,
		.file = bm_go_table_get_file(table, function, find_value(&symbolizer->files, address)),
		.line = (uint32_t)MAX(line, 0),
		.start_line = call.start_line,
		.is_wrapper = is_wrapper(table, call.id),
	};
	*call_address = call.call_address;
	return 0;
}

int bm_go_symbolizer_read_stack(struct bm_go_symbolizer *symbolizer, uint64_t address,
				bm_pprof_frames *frames, struct bm_error *err)
{
	size_t original_count = frames->count;
	int rc = bm_go_symbolizer_seek(symbolizer, address, err);

	for (size_t depth = 0; !rc && address && depth < BM_PPROF_INLINE_DEPTH_MAX; depth++) {
		struct bm_pprof_frame frame;

		rc = bm_go_symbolizer_get_frame(symbolizer, address, &frame, &address, err);
		if (!rc && (!frame.is_wrapper || (!address && frames->count == original_count)) &&
		    !bm_vec_push(frames, frame))
			rc = bm_fail_memory(err);
	}
	return rc == -ENOENT ? 0 : rc;
}

struct bm_pprof_frame bm_go_symbolizer_get_entry_frame(const struct bm_go_symbolizer *symbolizer)
{
	const struct bm_go_function *function = &symbolizer->function;

	return (struct bm_pprof_frame){
		.name = function->name,
		.file = bm_go_table_get_file(symbolizer->table, function,
					     find_value(&symbolizer->files, function->start)),
		.line = function->start_line,
		.start_line = function->start_line,
		.is_wrapper = is_wrapper(symbolizer->table, function->id),
	};
}
