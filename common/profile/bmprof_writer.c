#include "common/profile/bmprof_writer.h"

#include "common/error.h"
#include "common/profile/binary_stats.h"
#include "common/profile/bmprof_format.h"
#include "common/profile/context_trimming.h"
#include "common/util.h"
#include "proto/branchmill.pb-c.h"

#include <xxhash.h>

struct bmprof_writer {
	const struct bm_profile *profile;
	unsigned threads;
	FILE *out;
	bm_bytes message;
	uint64_t frame_count;
	/* The tables from BM_CONTEXTS on, which are sorted first because trimming changes their sizes. */
	struct bm_rows contexts[BM_CONTEXT_TABLE_COUNT];
};

static bool write_frame(struct bmprof_writer *writer, const ProtobufCMessage *message, size_t size_max)
{
	if (!bm_vec_reserve(&writer->message, size_max + 1))
		return false;

	size_t size = protobuf_c_message_pack(message, writer->message.items);
	struct bm_bmprof_frame frame = { (uint32_t)size, XXH3_64bits_withSeed(writer->message.items, size,
									      writer->frame_count++) };

	fwrite(&frame, sizeof(frame), 1, writer->out);
	fwrite(writer->message.items, 1, size, writer->out);
	return size <= BM_BMPROF_FRAME_MAX;
}

static ProtobufCBinaryData wrap_bytes(const void *data, size_t size)
{
	return (ProtobufCBinaryData){ size, (uint8_t *)data };
}

static bool write_header(struct bmprof_writer *writer, const bm_binary_stats_vec *binary_stats)
{
	const struct bm_profile *profile = writer->profile;
	Bmprof__Header header = BMPROF__HEADER__INIT;
	Bmprof__Total totals[BM_STAT_COUNT], *total_list[BM_STAT_COUNT];
	Bmprof__Binary *binaries = calloc(binary_stats->count + 1, sizeof(*binaries));

	header.binaries = calloc(binary_stats->count + 1, sizeof(void *));
	header.totals = total_list;
	for (size_t i = 0; binaries && header.binaries && i < binary_stats->count; i++) {
		const struct bm_binary *binary = binary_stats->items[i].binary;

		bmprof__binary__init(&binaries[i]);
		binaries[i].path = wrap_bytes(binary->path, strlen(binary->path));
		binaries[i].build_id = wrap_bytes(binary->build_id.bytes, binary->build_id.size);
		binaries[i].code_id = binary->code_id;
		binaries[i].kind = (Bmprof__Binary__Kind)binary->kind;
		header.binaries[header.n_binaries++] = &binaries[i];
	}
	for (size_t i = 0; i < BM_STAT_COUNT; i++) {
		bmprof__total__init(&totals[i]);
		totals[i].group = (char *)bm_stat_info[i].group;
		totals[i].name = (char *)bm_stat_info[i].name;
		totals[i].value = profile->stats.values[i];
		if (totals[i].value)
			total_list[header.n_totals++] = &totals[i];
	}
	header.sources = profile->sources;
	header.event = wrap_bytes(profile->event, strlen(profile->event));
	for (size_t i = 0; i < BM_CONTEXTS; i++)
		header.blocks += howmany(bm_table_count_rows(&profile->tables[i]), BM_BMPROF_BLOCK_ROWS);
	for (size_t i = 0; i < BM_CONTEXT_TABLE_COUNT; i++)
		header.blocks += howmany(writer->contexts[i].count, BM_BMPROF_BLOCK_ROWS);

	bool ok = header.n_binaries == binary_stats->count &&
		  write_frame(writer, &header.base, bmprof__header__get_packed_size(&header));

	free(header.binaries);
	free(binaries);
	return ok;
}

/* Writes block, which packs into at most size_max bytes, as the extension of an empty block. */
static bool write_extension(struct bmprof_writer *writer, const Bmprof__Block *block, size_t size_max)
{
	Bmprof__Block outer = BMPROF__BLOCK__INIT;
	uint8_t *packed = malloc(size_max);

	if (!packed)
		return false;
	outer.extension = wrap_bytes(packed, bmprof__block__pack(block, packed));

	bool ok = write_frame(writer, &outer.base, bmprof__block__get_packed_size(&outer));

	free(packed);
	return ok;
}

static bool write_block(struct bmprof_writer *writer, enum bm_table table, const struct bm_row *rows,
			size_t count)
{
	constexpr size_t COLUMN_COUNT = 5;
	constexpr size_t VARINT_SIZE_MAX = 10;
	constexpr size_t BLOCK_OVERHEAD = 64;
	uint64_t *columns = malloc(COLUMN_COUNT * count * sizeof(*columns));
	Bmprof__Block block = BMPROF__BLOCK__INIT;

	if (!columns)
		return false;
	block.table = (Bmprof__Block__Table)table;
	block.n_key0 = block.n_key1 = block.n_key2 = block.n_count = block.n_extra = count;
	block.key0 = (int64_t *)columns;
	block.key1 = (int64_t *)columns + count;
	block.key2 = (int64_t *)columns + 2 * count;
	block.count = columns + 3 * count;
	block.extra = columns + 4 * count;
	for (uint64_t i = 0, previous = 0; i < count; i++) {
		const uint64_t *key = rows[i].key;
		bool has_context = table >= BM_CONTEXTS;

		block.key0[i] = (int64_t)(key[0] - (i ? rows[i - 1].key[0] : 0));
		block.key1[i] = bm_bmprof_encode_delta(key[1], has_context ? previous : key[0]);
		previous = has_context && !key[1] ? previous : key[1];
		block.key2[i] = bm_bmprof_encode_delta(key[2], previous);
		previous = key[2] ?: previous;
		block.count[i] = rows[i].count;
		block.extra[i] = rows[i].extra;
	}

	size_t size_max = COLUMN_COUNT * VARINT_SIZE_MAX * count + BLOCK_OVERHEAD;
	bool ok = table >= BM_WALK_ENDS ? write_extension(writer, &block, size_max)
					: write_frame(writer, &block.base, size_max);

	free(columns);
	return ok;
}

/* Initializes rows with the rows of table, renumbered by numbers and sorted. */
static bool sort_table(const struct bmprof_writer *writer, enum bm_table table, const uint32_t *numbers,
		       struct bm_rows *rows)
{
	const struct bm_sharded_table *counts = &writer->profile->tables[table];

	if (!bm_rows_init(rows, bm_table_count_rows(counts)))
		return false;
	bm_table_each(row, counts)
		rows->items[rows->count++] = bm_row_renumber(*row, numbers);
	bm_rows_combine(rows, writer->threads);
	return true;
}

static bool write_table(struct bmprof_writer *writer, enum bm_table table, const uint32_t *numbers)
{
	struct bm_rows sorted = {},
		       *rows = table < BM_CONTEXTS ? &sorted : &writer->contexts[table - BM_CONTEXTS];
	bool ok = table >= BM_CONTEXTS || sort_table(writer, table, numbers, &sorted);

	for (size_t first = 0; ok && first < rows->count; first += BM_BMPROF_BLOCK_ROWS)
		ok = write_block(writer, table, rows->items + first,
				 MIN(rows->count - first, BM_BMPROF_BLOCK_ROWS));
	bm_rows_free(&sorted);
	return ok;
}

int bm_bmprof_write(const struct bm_profile *profile, unsigned threads, FILE *out, struct bm_error *err)
{
	const struct bm_bmprof_preamble preamble = { BM_BMPROF_MAGIC, BM_BMPROF_VERSION };
	struct bmprof_writer writer = { .profile = profile, .threads = threads, .out = out };
	uint32_t *numbers = calloc(profile->binaries.count, sizeof(*numbers));
	bm_binary_stats_vec binary_stats = {};
	bool ok = numbers && !bm_binary_stats_collect(profile, &binary_stats, err);

	for (size_t i = 0; ok && i < binary_stats.count; i++)
		numbers[binary_stats.items[i].number] = (uint32_t)i + 1;
	for (size_t i = 0; ok && i < BM_CONTEXT_TABLE_COUNT; i++)
		ok = sort_table(&writer, BM_CONTEXTS + i, numbers, &writer.contexts[i]);
	ok = ok && bm_contexts_trim(writer.contexts, BM_CONTEXTS_MAX, threads);
	fwrite(&preamble, sizeof(preamble), 1, out);
	ok = ok && write_header(&writer, &binary_stats);
	for (enum bm_table table = 0; ok && table < BM_TABLE_COUNT; table++)
		ok = write_table(&writer, table, numbers);
	for (size_t i = 0; i < BM_CONTEXT_TABLE_COUNT; i++)
		bm_rows_free(&writer.contexts[i]);
	bm_vec_free(&writer.message);
	bm_vec_free(&binary_stats);
	free(numbers);
	return ok ? 0 : bm_fail_memory(err);
}
