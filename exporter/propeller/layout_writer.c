/* Propeller's two profiles: clusters of blocks for clang, and an order of symbols for the linker. */
#include "exporter/dwarf/compile_units.h"
#include "exporter/profile/format.h"
#include "exporter/propeller/layout.h"

#include <inttypes.h>

struct layout_writer {
	const struct bm_binary_profile *binary;
	struct bm_bb_counts counts;
	struct bm_alias_table table;
	struct bm_code_layout layout;
	struct bm_units units;
	Dwarf *dwarf;
	bool is_v1;
};

/* Returns the lowest clang major version in the .comment section of file, or 0. */
static unsigned find_clang_version(const struct bm_elf *file)
{
	static const char prefix[] = "clang version ";
	GElf_Shdr header;
	Elf_Data *data = elf_getdata(bm_elf_find_section(file, 0, ".comment", &header), nullptr);
	unsigned lowest = 0;

	if (!data || !data->d_buf)
		return 0;
	for (const char *pos = data->d_buf, *end = pos + data->d_size;
	     (pos = memmem(pos, (size_t)(end - pos), prefix, strlen(prefix)));) {
		unsigned version = 0;

		for (pos += strlen(prefix); pos < end && *pos >= '0' && *pos <= '9'; pos++)
			version = 10 * version + (unsigned)(*pos - '0');
		lowest = lowest ? MIN(lowest, version) : version;
	}
	return lowest;
}

/* Copies to name the source file of the code at address, as passed to the compiler but without a leading
 * "./". Returns false if the file is unknown. */
static bool find_source_file(const struct layout_writer *writer, uint64_t address, char name[PATH_MAX])
{
	const struct bm_unit_range *range = bm_units_find(&writer->units, address);
	struct bm_unit unit = {};
	struct bm_error ignored;
	bool is_open = range && !bm_unit_open(&unit, &writer->units, writer->dwarf, range->unit, &ignored);
	const char *path = is_open ? dwarf_diename(&unit.root) : nullptr;

	while (path && !strncmp(path, "./", 2))
		path += 2;

	bool is_known = path && snprintf(name, PATH_MAX, "%s", path) < PATH_MAX;

	bm_unit_close(&unit);
	return is_known;
}

/* Writes the g line, with the counts of the blocks and edges of function, and the h line, with its block
 * hashes. Both list cold blocks too, because clang ignores a function if too few of its blocks match. */
static void write_counts_and_hashes(const struct layout_writer *writer,
				    const struct bm_mapped_function *function, FILE *out)
{
	const struct bm_basic_block *blocks = writer->counts.map.blocks.items;
	const struct bm_cfg *cfg = &writer->layout.cfg;
	uint32_t end = function->first + function->count;

	fputc('g', out);
	for (uint32_t b = function->first; b < end; b++) {
		if (cfg->is_clone[b])
			continue;

		struct bm_rows jumps = bm_rows_find_range(&cfg->jumps, b, b + 1);

		fprintf(out, " %u:%" PRIu64, blocks[b].id, cfg->frequencies[b]);
		bm_vec_each(jump, &jumps)
			fprintf(out, ",%u:%" PRIu64, blocks[jump->edge.to].id, jump->count);
	}
	fputs("\nh", out);
	for (uint32_t b = function->first; b < end; b++)
		if (!cfg->is_clone[b])
			fprintf(out, " %u:%" PRIx64, blocks[b].id, blocks[b].hash);
	fputc('\n', out);
}

static void write_function(const struct layout_writer *writer, uint32_t function, struct bm_aliases aliases,
			   FILE *out)
{
	const struct bm_block_map *map = &writer->counts.map;
	const uint32_t *hot = writer->layout.blocks + map->functions.items[function].first;

	const char *name_prefix = writer->is_v1 ? "f " : "!", *separator = writer->is_v1 ? " " : "/";
	const char *cluster_prefix = writer->is_v1 ? "\nc" : "\n!!";

	for (size_t i = 0; i < aliases.count; i++)
		fprintf(out, "%s%s", i ? separator : name_prefix, aliases.items[i].name);
	for (uint32_t i = 0; i < writer->layout.hot_counts[function]; i++)
		fprintf(out, "%s%u", i ? " " : cluster_prefix, map->blocks.items[hot[i]].id);
	fputc('\n', out);
	if (writer->is_v1 && map->functions.items[function].has_hashes)
		write_counts_and_hashes(writer, &map->functions.items[function], out);
}

/* Returns unit, filled with the function's source file, if that distinguishes it from all other functions
 * with one of its aliases; else NULL. */
static const char *find_unique_source_file(const struct layout_writer *writer, struct bm_aliases aliases,
					   char unit[PATH_MAX])
{
	char other_unit[PATH_MAX];

	if (!find_source_file(writer, aliases.items->address, unit) || strpbrk(unit, " \t\r\n"))
		return nullptr;
	bm_vec_each(other, &writer->table.ambiguous) {
		for (size_t i = 0; i < aliases.count; i++) {
			if (other->address == aliases.items->address ||
			    strcmp(other->name, aliases.items[i].name))
				continue;
			if (find_source_file(writer, other->address, other_unit) && !strcmp(other_unit, unit))
				return nullptr;
		}
	}
	return unit;
}

static int write_clusters(struct layout_writer *writer, FILE *out, struct bm_error *err)
{
	const struct bm_binary_profile *binary = writer->binary;
	const char *example = nullptr;
	char path[PATH_MAX];
	size_t skipped_count = 0;
	bool needs_units = writer->is_v1 && writer->table.ambiguous.count;
	int rc = needs_units ? bm_units_read(binary->file, binary->threads, &writer->units, err) : 0;

	writer->dwarf = writer->units.ranges.count ? bm_dwarf_open(&writer->units.sections) : nullptr;
	if (writer->units.ranges.count && !writer->dwarf)
		return bm_fail_memory(err);
	if (writer->is_v1)
		fputs("v1\n", out);
	for (size_t i = 0; !rc && i < writer->layout.function_count; i++) {
		uint32_t function = writer->layout.functions[i];
		struct bm_aliases aliases =
			bm_layout_get_aliases(&writer->counts.map, &writer->table, function);
		bool is_ambiguous = aliases.count && bm_aliases_are_ambiguous(&writer->table, aliases);
		const char *unit = is_ambiguous ? find_unique_source_file(writer, aliases, path) : nullptr;

		if (unit)
			fprintf(out, "m %s\n", unit);
		if (unit || !is_ambiguous)
			write_function(writer, function, aliases, out);
		else if (!skipped_count++)
			example = aliases.items->name;
	}
	if (skipped_count)
		bm_warn(binary->logger,
			"%s: %zu hot functions, such as %s, share their name with another and keep their block order; build with -funique-internal-linkage-names",
			binary->file->path, skipped_count, example);
	return rc;
}

static bool has_cold_blocks(const struct layout_writer *writer, uint32_t index)
{
	const struct bm_mapped_function *function = &writer->counts.map.functions.items[index];
	uint32_t original_count = 0;

	for (uint32_t b = function->first; b < function->first + function->count; b++)
		original_count += !writer->layout.cfg.is_clone[b];
	return writer->layout.hot_counts[index] < original_count;
}

static void write_symbols(struct layout_writer *writer, FILE *out)
{
	const struct bm_block_map *map = &writer->counts.map;

	for (int cold = 0; cold < 2; cold++) {
		for (size_t i = 0; i < writer->layout.function_count; i++) {
			uint32_t function = writer->layout.functions[i];

			if (!cold || has_cold_blocks(writer, function))
				bm_aliases_write(&writer->table,
						 bm_layout_get_aliases(map, &writer->table, function),
						 cold ? ".cold" : "", out);
		}
	}
}

int bm_propeller_layout_write(const struct bm_binary_profile *binary, FILE *const *out, struct bm_error *err)
{
	struct layout_writer writer = { .binary = binary };
	int rc = bm_bb_counts_build(binary, &writer.counts, err);

	if (!rc && !writer.counts.map.blocks.count)
		rc = bm_fail(err, -ENODATA,
			     "%s: it has no block map; build it with clang's " BM_BLOCK_MAP_FLAG
			     ", or use -f symbol-order",
			     binary->file->path);
	rc = rc ?: bm_alias_table_read(binary->file, &writer.table, err);
	rc = rc ?: bm_code_layout_build(&writer.counts, &writer.table, binary->threads, &writer.layout, err);
	if (!rc && !writer.layout.function_count)
		rc = bm_fail(
			err, -ENODATA,
			"%s: none of its sampled functions is in its block map; build all of it with " BM_BLOCK_MAP_FLAG,
			binary->file->path);
	/* Every clang reads the version 0 syntax, and clang before 18 silently ignores version 1. */
	writer.is_v1 = writer.counts.map.version > 2 ||
		       (writer.counts.map.version == 2 && find_clang_version(binary->file) >= 18);
	rc = rc ?: write_clusters(&writer, out[0], err);
	if (!rc)
		write_symbols(&writer, out[1]);
	bm_dwarf_close(writer.dwarf);
	bm_units_free(&writer.units);
	bm_code_layout_free(&writer.layout);
	bm_alias_table_free(&writer.table);
	bm_bb_counts_free(&writer.counts);
	return rc;
}
