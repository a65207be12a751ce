#include "exporter/source/line_counter.h"

#include <xxhash.h>

static uint64_t get_line_address(struct bm_line_rows lines, size_t row)
{
	return row < lines.count ? lines.items[row].address : UINT64_MAX;
}

static bool count_line(struct unit_reader *reader, const struct inline_frame *frame, uint64_t location,
		       uint64_t copy, uint64_t count)
{
	auto lines = &reader->result->tables[BM_RESULT_LINES];
	uint64_t key = bm_hash_u64(frame->id + location) ^ bm_hash_u64(frame->copy + copy),
		 index = bm_hash_map_get(&reader->line_indices, key);

	if (index)
		lines->items[index - 1].count = MAX(lines->items[index - 1].count, count);
	return index || (bm_push_row(lines, .line = { frame->id, location, 0 }, .count = count) &&
			 bm_hash_map_put(&reader->line_indices, key, lines->count));
}

static bool add_position(struct unit_reader *reader, const struct inline_frame *frame, struct bm_line_row row,
			 struct bm_pc_range range)
{
	const char *identifier = frame->declaration.identifier;

	return !row.number || !identifier ||
	       bm_push_row(&reader->result->tables[BM_RESULT_POSITIONS],
			   .position = { range.start, range.end,
					 XXH3_64bits(identifier, strlen(identifier)) + row.number -
						 frame->declaration.line });
}

/* Adds the inline stack of address, which is at line in the frame with the given index. */
static bool add_frames(struct unit_reader *reader, uint64_t address, uint32_t index, uint32_t line)
{
	for (uint64_t depth = 0;; depth++) {
		const struct inline_frame *frame = &reader->frames.items[index];

		if (!bm_push_row(&reader->result->tables[BM_RESULT_FRAMES],
				 .frame = { address, depth, frame->declaration.name }, .count = line,
				 .start_line = frame->declaration.line))
			return false;
		if (!index)
			return true;
		line = frame->call_line;
		index = frame->parent;
	}
}

/* Counts the bytes of range, which have the same frame, line row and count. calls are the calls from those
 * bytes. */
static bool count_bytes(struct unit_reader *reader, struct inline_frame *frame, struct bm_line_row row,
			struct bm_pc_range range, uint64_t count, struct bm_rows calls)
{
	uint64_t size = range.end - range.start;

	if (!count && !calls.count && !reader->keeps_zeros)
		return true;
	bm_add_count(&reader->stats->attributed, bm_multiply_sat(count, size));
	if (reader->input->locates_code || (!row.number && reader->input->dialect == BM_SOURCE_FOR_GCC))
		return true;

	struct bm_discriminator fields =
		bm_discriminator_decode(row.discriminator, reader->stats->gcc, reader->input->encoding);
	uint64_t location = get_location(reader, frame, row.number, fields);

	frame->is_used = true;
	if (reader->input->maps_code)
		return bm_push_row(&reader->result->tables[BM_RESULT_POSITIONS],
				   .position = { range.start, range.end, frame->id }, .count = location,
				   .extra = fields.factor);
	bm_add_count(&frame->row.count, bm_multiply_sat(count, size));
	bm_vec_each(call, &calls)
		if (!bm_push_row(&reader->result->tables[BM_RESULT_CALLS],
				 .line = { frame->id, location, call->branch.target }, .count = call->count))
			return false;
	return count_line(reader, frame, location, fields.copy, bm_multiply_sat(count, fields.factor));
}

static bool map_bytes_to_frames(struct unit_reader *reader, struct bm_pc_range part)
{
	reader->frame_map.count = 0;
	if (!bm_vec_reserve(&reader->frame_map, part.end - part.start))
		return false;
	memset(reader->frame_map.items, 0, (part.end - part.start) * sizeof(uint32_t));
	bm_vec_each(range, &reader->frame_ranges)
		for (uint64_t pos = MAX(range->start, part.start); pos < MIN(range->end, part.end); pos++)
			reader->frame_map.items[pos - part.start] = range->frame;
	return true;
}

/* Sets *line to the last line that usually runs before the merged call at address, if it is in the same frame
 * and is not that of another call. lines are those of part. */
static bool find_merged_call_line(struct unit_reader *reader, struct bm_pc_range part,
				  struct bm_line_rows lines, uint64_t address, struct bm_line_row *line)
{
	const uint32_t *frames = reader->frame_map.items;
	struct bm_call_path path;

	if (!bm_call_path_find(&reader->path_finder, &reader->input->counts, address, &path))
		return false;
	for (size_t i = 1; i < path.length && !line->number; i++) {
		uint64_t previous = path.addresses[i];
		size_t row = bm_vec_rank(&lines, address, previous + 1);

		if (bm_rows_find_range(&reader->input->calls, previous, previous + 1).count)
			break;
		if (row && previous >= part.start && previous < part.end &&
		    frames[previous - part.start] == frames[address - part.start])
			*line = lines.items[row - 1];
	}
	return true;
}

static bool count_part(struct unit_reader *reader, struct bm_pc_range part)
{
	const struct bm_rows *steps = &reader->input->steps;
	struct bm_rows calls = bm_rows_find_range(&reader->input->calls, part.start, part.end);
	struct bm_line_rows lines = bm_line_table_select(&reader->result->lines, part.start,
							 reader->frames.items->declaration.line);
	size_t step = bm_vec_rank(steps, site.address, part.start + 1),
	       row = bm_vec_rank(&lines, address, part.start), call = 0;
	bool ok = map_bytes_to_frames(reader, part);

	for (uint64_t pos = part.start, next; ok && pos < part.end; pos = next) {
		uint32_t frame = reader->frame_map.items[pos - part.start];
		struct bm_rows own_calls = { calls.items + call, 0, 0 };

		while (step < steps->count && steps->items[step].site.address <= pos)
			step++;
		while (get_line_address(lines, row) <= pos)
			row++;

		uint64_t limit = MIN(MIN(part.end, get_line_address(lines, row)),
				     step < steps->count ? steps->items[step].site.address : UINT64_MAX);

		for (next = pos + 1; next < limit && reader->frame_map.items[next - part.start] == frame;)
			next++;
		for (; call < calls.count && calls.items[call].branch.source < next; call++)
			own_calls.count++;

		struct bm_line_row line = row ? lines.items[row - 1] : (struct bm_line_row){};
		uint64_t count = step ? steps->items[step - 1].count : 0;

		if (!line.number && own_calls.count && reader->input->dialect == BM_SOURCE_FOR_LLVM &&
		    !reader->input->binary->is_plain &&
		    !find_merged_call_line(reader, part, lines, own_calls.items->branch.source, &line))
			return false;
		ok = count_bytes(reader, &reader->frames.items[frame], line,
				 (struct bm_pc_range){ pos, next }, count, own_calls);
		if (ok && reader->input->finds_frames)
			ok = !count || add_frames(reader, pos, frame, line.number);
		else if (ok && reader->input->locates_code)
			ok = add_position(reader, &reader->frames.items[frame], line,
					  (struct bm_pc_range){ pos, next });
	}
	return ok;
}

static bool add_first_time(struct unit_reader *reader, uint64_t name)
{
	uint64_t first = 0;

	bm_vec_each(part, &reader->parts) {
		struct bm_rows samples =
			bm_rows_find_range(&reader->input->counts.samples, part->start, part->end);

		bm_vec_each(sample, &samples)
			first = bm_min_nonzero(first, sample->first_time);
	}
	return !first || bm_push_row(&reader->result->tables[BM_RESULT_TIMES], .key = { name, first });
}

static bool add_instances(struct unit_reader *reader, bool is_entry, bool is_alias)
{
	struct inline_frame *function = reader->frames.items;
	uint64_t start = reader->parts.items->start, name = function->row.instance.name;
	struct bm_rows entries = bm_rows_find_range(&reader->input->entries, start, start + 1);

	if (entries.count && is_entry) {
		function->row.entry_count = entries.items->count;
		function->is_used = true;
		if (!is_alias &&
		    !bm_push_row(&reader->result->tables[BM_RESULT_ENTRIES], .key = { start, name }))
			return false;
	}
	for (size_t i = reader->frames.count; i--;) {
		struct inline_frame *frame = &reader->frames.items[i],
				    *parent = &reader->frames.items[frame->parent];

		if (frame->is_used && !bm_vec_push(&reader->result->tables[BM_RESULT_INSTANCES], frame->row))
			return false;
		if (frame->row.instance.parent == BM_SOURCE_ROOT)
			continue;
		parent->is_used |= frame->is_used;
		bm_add_count(&parent->row.count, frame->row.count);
	}
	return add_first_time(reader, name);
}

bool bm_source_count_function(struct unit_reader *reader, bool is_entry, bool is_alias)
{
	uint64_t counted_weight = reader->stats->attributed;

	bm_vec_each(part, &reader->parts)
		if (part->start < part->end && !count_part(reader, *part))
			return false;
	if (is_alias)
		reader->stats->attributed = counted_weight;
	return add_instances(reader, is_entry, is_alias);
}

uint64_t bm_source_find_first_line(const struct unit_reader *reader, uint64_t address)
{
	struct bm_line_rows lines = bm_line_table_select(&reader->result->lines, address, 0);

	for (size_t row = bm_vec_rank(&lines, address, address); get_line_address(lines, row) == address;
	     row++)
		if (lines.items[row].number)
			return lines.items[row].number;
	return 0;
}
