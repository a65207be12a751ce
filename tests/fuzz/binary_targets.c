/* binary_targets.c: targets for the code of a binary and its sections other than DWARF. */
#include "common/error.h"
#include "exporter/elf/bat.h"
#include "exporter/elf/eh_frame.h"
#include "exporter/elf/functions.h"
#include "exporter/elf/plt.h"
#include "exporter/mapping/mapping.h"
#include "exporter/pprof/go_frames.h"
#include "exporter/propeller/bb_addr_map.h"
#include "tests/fuzz/targets.h"

/* data is a .note.bolt_bat section. */
bool fuzz_bat(const uint8_t *data, size_t size)
{
	struct bm_bat bat;
	struct bm_bat_location location;
	struct bm_error err = { "" };
	int rc = bm_bat_parse(&bat, bm_cursor_make(data, size), &err);

	FUZZ_CHECK(!rc || (rc == -EBADMSG && *err.message && !bat.tables.count));
	FUZZ_CHECK(bat.tables.count + bat.entries.count + bat.secondary_offsets.count <= size);
	bm_vec_each(table, &bat.tables) {
		const struct bm_bat_table *hot = bm_bat_find_table(&bat, table->hot_address);

		FUZZ_CHECK(hot && hot->hot_address == hot->address);
		FUZZ_CHECK(table->first_secondary + table->secondary_count <= bat.secondary_offsets.count);
		for (size_t i = 0; i < table->entry_count; i++) {
			const struct bm_bat_entry *entry = &bat.entries.items[table->first_entry + i];

			FUZZ_CHECK(entry->address >= (i ? entry[-1].address : table->address));
			FUZZ_CHECK(bm_bat_translate(&bat, table->address, entry->address, BM_BAT_TARGET,
						    &location));
			FUZZ_CHECK(location.hot_address == hot->address);
		}
	}
	bm_bat_free(&bat);
	return !rc;
}

/* In the first byte, bit 0 selects the section type and bit 1 the address size. The section follows. */
bool fuzz_block_map(const uint8_t *data, size_t size)
{
	struct bm_block_map map = {};
	struct bm_error err;
	bool is_accepted =
		size && !bm_block_map_parse(&map, data + 1, size - 1, *data & 1, *data & 2 ? 4 : 8, "", &err);

	/* Lookups must stay within bounds even if the ranges are unsorted. */
	if (is_accepted && bm_vec_append(&map.by_address, map.ranges.items, map.ranges.count)) {
		bm_vec_each(block, &map.blocks) {
			FUZZ_CHECK(bm_block_map_find_source(&map, block->start) + 1 <= map.blocks.count);
			FUZZ_CHECK(bm_block_map_find_target(&map, block->start + block->size) + 1 <=
				   map.blocks.count);
		}
	}
	bm_block_map_free(&map);
	return is_accepted;
}

/* Opens the size bytes at data as *binary. Returns false if they are rejected. */
static bool open_binary(struct bm_elf *binary, const uint8_t *data, size_t size)
{
	char path[TEMPORARY_PATH_SIZE];
	FILE *file = create_memory_file(path);
	struct bm_error err = { "" };

	FUZZ_CHECK(fwrite(data, 1, size, file) == size && !fflush(file));

	int rc = bm_elf_open(binary, path, &err);

	FUZZ_CHECK(!rc || (rc == -ENOEXEC && *err.message));
	fclose(file);
	return !rc;
}

/* data is an ELF file. It counts as accepted if it has a landing pad. */
bool fuzz_eh_frame(const uint8_t *data, size_t size)
{
	struct bm_elf binary;
	bm_frames frames = {};
	bm_addresses landing_pads = {};
	bool is_accepted = false;

	if (!open_binary(&binary, data, size))
		return false;
	FUZZ_CHECK(bm_eh_frame_read(&binary, &frames));
	bm_vec_each(frame, &frames) {
		FUZZ_CHECK(frame->start && frame->start < frame->end);
		FUZZ_CHECK(frame == frames.items || frame[-1].start <= frame->start);
		landing_pads.count = 0;
		FUZZ_CHECK(bm_eh_frame_read_landing_pads(&binary, frame, &landing_pads));
		FUZZ_CHECK(landing_pads.count <= frame->end - frame->start && landing_pads.count <= size);
		is_accepted |= landing_pads.count > 0;
	}
	bm_vec_free(&landing_pads);
	bm_vec_free(&frames);
	bm_elf_close(&binary);
	return is_accepted;
}

/* Checks that the functions of binary, which include its PLT stubs, are sorted and do not overlap. */
static void check_functions(const struct bm_elf *binary)
{
	bm_functions functions = {};
	struct bm_error err;

	FUZZ_CHECK(bm_functions_read(binary, &functions, &err) != -ENOMEM);
	bm_vec_each(function, &functions) {
		FUZZ_CHECK(function->start <= function->end);
		FUZZ_CHECK(function == functions.items || function[-1].end <= function->start);
	}
	bm_functions_free(&functions);
}

/* data is an ELF file. It counts as accepted if a stub has a callee. */
bool fuzz_plt(const uint8_t *data, size_t size)
{
	struct bm_elf binary;
	bm_stubs stubs = {};
	bool is_accepted = false;

	if (!open_binary(&binary, data, size))
		return false;
	FUZZ_CHECK(bm_plt_read_stubs(&binary, &stubs));
	bm_vec_each(stub, &stubs) {
		FUZZ_CHECK(stub->section && stub->end - stub->start <= size);
		FUZZ_CHECK(!stub->callee || strlen(stub->callee) < size);
		is_accepted |= stub->callee != nullptr;
	}
	check_functions(&binary);
	bm_vec_free(&stubs);
	bm_elf_close(&binary);
	return is_accepted;
}

/* Returns the depth of the inline stack of address; 0 if the table is rejected. */
static size_t check_go_stack(struct bm_go_symbolizer *symbolizer, uint64_t address, size_t file_size)
{
	bm_pprof_frames frames = {};
	struct bm_error err = { "" };
	int rc = bm_go_symbolizer_read_stack(symbolizer, address, &frames, &err);
	size_t depth = rc ? 0 : frames.count;

	FUZZ_CHECK(rc ? rc == -ENODATA && *err.message : depth && depth <= BM_PPROF_INLINE_DEPTH_MAX);
	bm_vec_each(frame, &frames)
		FUZZ_CHECK(strlen(frame->name) < file_size && strlen(frame->file ?: "") < file_size);
	bm_vec_free(&frames);
	return depth;
}

/* data is an ELF file. It counts as accepted if an address has an inlined frame. */
bool fuzz_go_table(const uint8_t *data, size_t size)
{
	struct bm_elf binary;
	struct bm_go_table table;
	struct bm_go_symbolizer symbolizer = { .table = &table, .path = "input" };
	struct bm_error err = { "" };
	bool is_accepted = false;

	if (!open_binary(&binary, data, size))
		return false;

	int rc = bm_go_table_open(&table, binary.elf, symbolizer.path, &err);

	FUZZ_CHECK(!rc || ((rc == -ENODATA || rc == -ENOTSUP) && *err.message && !table.function_count));
	for (size_t i = 0; i < table.function_count; i++) {
		struct bm_go_function function = bm_go_table_get_function(&table, i);

		FUZZ_CHECK(function.start <= function.end && function.end - function.start <= size + 1);
		for (uint64_t address = function.start; address < function.end; address++)
			is_accepted |= check_go_stack(&symbolizer, address, size) > 1;
	}
	check_functions(&binary);
	bm_go_symbolizer_free(&symbolizer);
	bm_elf_close(&binary);
	return is_accepted;
}

/* Writes a row for each direct branch in function: an IP sample, or the branch and the range before it. */
static void write_function_rows(const struct bm_elf *file, const struct bm_decoder *decoder,
				const struct bm_function *function, enum bm_table table,
				struct bm_table_writer *writer)
{
	uint64_t range_start = bm_make_location(1, function->start);
	struct bm_insn insn;

	for (uint64_t address = function->start;
	     address < function->end && bm_insn_decode_at(decoder, file, address, &insn);
	     address += insn.size) {
		uint64_t location = bm_make_location(1, address), count = 1 + address % 97;

		if (insn.kind < BM_INSN_CALL)
			continue;
		if (table == BM_IPS) {
			bm_table_writer_add(writer,
					    &(struct bm_row){ .site.address = location, .count = count });
			continue;
		}
		bm_table_writer_add(writer,
				    &(struct bm_row){ .trace = { BM_LOCATION_NONE, range_start, location },
						      .count = count });
		if (insn.is_direct)
			bm_table_writer_add(
				writer,
				&(struct bm_row){ .trace = { location, bm_make_location(1, insn.operand),
							     BM_LOCATION_NONE },
						  .count = count });
		range_start = bm_make_location(1, address + insn.size);
	}
}

/* Returns a profile with rows in table for the code of file. The caller frees it. */
static struct bm_profile *generate_profile(const struct bm_elf *file, enum bm_table table)
{
	struct bm_profile *profile = bm_profile_new();
	struct bm_binary binary = { (char *)"", .kind = BM_BINARY_ADDRESSES };
	bm_functions functions = {};
	struct bm_decoder decoder;
	struct bm_error err;
	uint32_t number;

	FUZZ_CHECK(profile && !bm_profile_add_binary(profile, &binary, &number, &err) && number == 1);
	FUZZ_CHECK(bm_functions_read(file, &functions, &err) != -ENOMEM);

	struct bm_table_writer *writer = bm_table_writer_open(&profile->tables[table], 1);

	FUZZ_CHECK(writer);
	if (bm_decoder_init(&decoder, file))
		bm_vec_each(function, &functions)
			write_function_rows(file, &decoder, function, table, writer);
	FUZZ_CHECK(bm_table_writer_close(writer));
	bm_functions_free(&functions);
	return profile;
}

/* Maps generated rows in table from profiled to target. Returns whether a count was matched. */
static bool map_generated_profile(const struct bm_elf *profiled, const struct bm_elf *target,
				  enum bm_table table)
{
	struct bm_profile *profile = generate_profile(profiled, table);
	struct bm_binary_profile binary = { .profile = profile, .file = profiled, .threads = 1 };
	struct bm_build_mapping mapping = {};
	struct bm_mapping_result result = {};
	bm_binary_stats_vec matches = {};
	struct bm_error err = { "" };

	bm_profile_get_all_rows(profile, binary.tables);
	FUZZ_CHECK(!bm_binary_stats_collect(profile, &matches, &err));
	if (matches.count) {
		int rc = bm_binary_profile_bind(&binary, &matches, &err);

		rc = rc ?: bm_mapping_open(&mapping, target, 1, &err);
		rc = rc ?: bm_mapping_add(&mapping, &binary, &result, &err);
		FUZZ_CHECK(!rc || (rc != -ENOMEM && *err.message));
	}

	double matched_count = result.counts.exact + result.counts.approximate;

	FUZZ_CHECK(matched_count >= 0 && matched_count <= result.counts.total * 1.000001);
	bm_mapping_result_free(&result);
	bm_mapping_close(&mapping);
	bm_binary_profile_free(&binary);
	bm_vec_free(&matches);
	bm_profile_free(profile);
	return matched_count > 0;
}

/* data is two ELF files, which are mapped to each other. It counts as accepted if counts are matched. */
bool fuzz_mapping(const uint8_t *data, size_t size)
{
	const uint8_t *second = size ? memmem(data + 1, size - 1, ELFMAG, SELFMAG) : nullptr;
	struct bm_elf files[2] = {};
	bool is_accepted = false;

	if (second && open_binary(&files[0], data, (size_t)(second - data)) &&
	    open_binary(&files[1], second, size - (size_t)(second - data)))
		for (size_t i = 0; i < BM_COUNT(files); i++) {
			is_accepted |= map_generated_profile(&files[i], &files[!i], BM_TRACES);
			is_accepted |= map_generated_profile(&files[i], &files[!i], BM_IPS);
		}
	bm_elf_close(&files[0]);
	bm_elf_close(&files[1]);
	return is_accepted;
}
