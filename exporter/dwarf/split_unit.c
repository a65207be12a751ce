/* A split unit gets its own libdw handle, on its slices of the .dwo sections and of the binary's .debug_addr,
 * .debug_ranges and .debug_line. */
#include "exporter/dwarf/split_unit.h"

#include "common/error.h"
#include "common/util.h"

#include <dwarf.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

constexpr int RNGLISTS_HEADER_SIZE = 12;
constexpr int RNGLISTS_HEADER_SIZE_64 = 20;

int bm_split_open_package(struct bm_units *units, unsigned threads, struct bm_error *err)
{
	const struct bm_elf *package = units->binary->package;
	char path[PATH_MAX];

	if (!package && !bm_dwarf_find_package(units->binary, path))
		return 0;

	int rc = package ? 0 : bm_elf_open_debug(&units->package_file, path, err);

	return rc ?: bm_dwarf_sections_read(&units->package, package ?: &units->package_file, threads, err);
}

/* Returns the 1-based row of the unit id in the hash table of a package index; 0 if it is absent. */
static uint32_t find_row(const uint8_t *ids, const uint8_t *rows, uint64_t slots, uint64_t id)
{
	uint64_t slot = id;

	for (uint64_t probe = 0; probe < slots; probe++, slot += id >> 32 | 1) {
		uint32_t row = bm_load32(rows + 4 * (slot & (slots - 1)));

		if (!row || bm_load64(ids + 8 * (slot & (slots - 1))) == id)
			return row;
	}
	return 0;
}

/* Restricts the sections of a package to the contributions of the unit id. Returns false if it is absent. */
static bool select_package_unit(struct bm_dwarf_sections *sections, uint64_t id)
{
	struct bm_cursor index = sections->data[BM_DWARF_CU_INDEX];
	uint64_t version = bm_cursor_read_u32(&index), column_count = bm_cursor_read_u32(&index),
		 count = bm_cursor_read_u32(&index), slots = bm_cursor_read_u32(&index);
	const uint8_t *ids = bm_cursor_read_array(&index, slots, 8),
		      *rows = bm_cursor_read_array(&index, slots, 4);
	const uint8_t *offsets = bm_cursor_read_array(&index, count + 1, 4 * column_count),
		      *sizes = bm_cursor_read_array(&index, count, 4 * column_count);
	uint64_t row = index.overrun ? 0 : find_row(ids, rows, slots, id);

	if (!row || row > count)
		return false;
	for (size_t i = 0; i < column_count; i++) {
		uint32_t section_id = bm_load32(offsets + 4 * i);
		size_t kind = section_id == DW_SECT_INFO		       ? BM_DWARF_INFO
			      : section_id == DW_SECT_ABBREV		       ? BM_DWARF_ABBREV
			      : section_id == DW_SECT_STR_OFFSETS	       ? BM_DWARF_STR_OFFSETS
			      : section_id == DW_SECT_RNGLISTS && version == 5 ? BM_DWARF_RNGLISTS
									       : BM_DWARF_LINE;

		sections->data[kind] = bm_dwarf_slice(sections->data[kind],
						      bm_load32(offsets + 4 * (row * column_count + i)),
						      bm_load32(sizes + 4 * ((row - 1) * column_count + i)));
	}
	return true;
}

static bool find_root(struct bm_unit *unit, uint64_t id)
{
	Dwarf_Die root;
	uint64_t unit_id;
	uint8_t type;

	for (Dwarf_CU *cu = nullptr;
	     !dwarf_get_units(unit->split, cu, &cu, nullptr, &type, &root, nullptr);) {
		if (type == DW_UT_split_compile &&
		    !dwarf_cu_info(cu, nullptr, nullptr, nullptr, nullptr, &unit_id, nullptr,
				   &unit->offset_size) &&
		    unit_id == id) {
			unit->root = root;
			return true;
		}
	}
	return false;
}

static int open_split_handle(struct bm_unit *unit, const struct bm_units *units,
			     struct bm_dwarf_sections sections, uint64_t id, struct bm_error *err)
{
	Dwarf_Die *die = &unit->skeleton;
	uint64_t addr_base =
		bm_dwarf_get_number(die, DW_AT_addr_base) ?: bm_dwarf_get_number(die, DW_AT_GNU_addr_base);
	uint64_t ranges_base = bm_dwarf_get_number(die, DW_AT_GNU_ranges_base);

	sections.data[BM_DWARF_ADDR] = bm_units_slice(units, BM_DWARF_ADDR, addr_base);
	sections.data[BM_DWARF_RANGES] = bm_units_slice(units, BM_DWARF_RANGES, ranges_base);
	sections.data[BM_DWARF_LINE] =
		bm_units_slice(units, BM_DWARF_LINE, bm_dwarf_get_number(die, DW_AT_stmt_list));
	sections.data[BM_DWARF_CU_INDEX].remaining = 0;
	unit->dies = sections.data[BM_DWARF_INFO];
	unit->range_lists = sections.data[BM_DWARF_RNGLISTS];
	unit->split = bm_dwarf_open(&sections);
	if (!unit->split && errno == ENOMEM)
		return bm_fail_memory(err);
	if (unit->split && find_root(unit, id))
		return 0;
	return bm_fail(err, -ESTALE,
		       "%s is corrupt or from a different build; restore the file built with the binary",
		       sections.file->path);
}

/* Opens the first .dwo file that contains the unit id, searching the compilation directory and then the
 * directory of the binary. */
static int open_dwo_file(struct bm_unit *unit, const struct bm_units *units, const char *dwo_name,
			 uint64_t id, struct bm_error *err)
{
	const char *directory = bm_dwarf_get_string(&unit->skeleton, DW_AT_comp_dir) ?: ".";
	const char *binary = units->binary->path;
	int directory_length = (int)(basename(binary) - binary);
	char paths[3][PATH_MAX];

	if (*dwo_name == '/')
		directory = "";
	snprintf(paths[0], PATH_MAX, "%s%s%s", directory, *directory ? "/" : "", dwo_name);
	snprintf(paths[1], PATH_MAX, "%.*s%s", directory_length, binary, dwo_name);
	snprintf(paths[2], PATH_MAX, "%.*s%s", directory_length, binary, basename(dwo_name));

	int rc = bm_fail(
		err, -ENOENT,
		"%s is missing; copy it to the binary's directory, or pack all .dwo files into %s.dwp",
		paths[0], binary);

	for (size_t i = 0; rc && rc != -ENOMEM && i < BM_COUNT(paths); i++) {
		if (access(paths[i], F_OK))
			continue;
		rc = bm_elf_open_debug(&unit->split_file, paths[i], err);
		rc = rc ?: bm_dwarf_sections_read(&unit->split_sections, &unit->split_file, 1, err);
		rc = rc ?: open_split_handle(unit, units, unit->split_sections, id, err);
		if (rc)
			bm_unit_close(unit);
	}
	return rc;
}

int bm_split_open(struct bm_unit *unit, const struct bm_units *units, const char *dwo_name,
		  struct bm_error *err)
{
	struct bm_dwarf_sections sections = units->package;
	uint64_t id = 0;

	dwarf_cu_info(unit->skeleton.cu, nullptr, nullptr, nullptr, nullptr, &id, nullptr, nullptr);
	dwarf_lowpc(&unit->skeleton, &unit->base);

	int rc = select_package_unit(&sections, id) ? open_split_handle(unit, units, sections, id, err)
						    : open_dwo_file(unit, units, dwo_name, id, err);

	if (rc)
		bm_unit_close(unit);
	if (rc == -ENOENT && sections.file)
		return bm_fail(err, rc,
			       "%s does not contain %s: it is corrupt or from a different build; rerun dwp",
			       sections.file->path, dwo_name);
	return rc;
}

static ptrdiff_t read_offset(const struct bm_unit *unit, struct bm_cursor *bytes)
{
	uint64_t offset = unit->offset_size == 8 ? bm_cursor_read_u64(bytes) : bm_cursor_read_u32(bytes);

	return bytes->overrun || offset > INT32_MAX ? -1 : (ptrdiff_t)offset;
}

ptrdiff_t bm_split_get_range_list_offset(const struct bm_unit *unit, Dwarf_Die *die)
{
	Dwarf_Attribute attribute;

	if (!dwarf_attr(die, DW_AT_ranges, &attribute))
		return 0;

	/* libdw has checked only that the value starts within the unit. */
	const uint8_t *end = unit->dies.pos + unit->dies.remaining;
	struct bm_cursor value = bm_cursor_make(attribute.valp, (size_t)(end - attribute.valp)),
			 lists = unit->range_lists;
	ptrdiff_t header = unit->offset_size == 8 ? RNGLISTS_HEADER_SIZE_64 : RNGLISTS_HEADER_SIZE;

	if (attribute.form != DW_FORM_rnglistx)
		return attribute.form == DW_FORM_sec_offset ? read_offset(unit, &value) : -1;
	bm_cursor_read_array(&lists, 1, (size_t)header);
	bm_cursor_read_array(&lists, bm_cursor_read_uleb128(&value), unit->offset_size);

	ptrdiff_t offset = read_offset(unit, &lists);

	return offset < 0 ? -1 : header + offset;
}
