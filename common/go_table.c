#include "common/go_table.h"

#include "common/error.h"
#include "common/util.h"

#include <gelf.h>
#include <inttypes.h>

constexpr uint32_t MAGIC_1_20 = 0xfffffff1;
constexpr uint32_t MAGIC_1_18 = 0xfffffff0;
constexpr uint32_t MAGIC_1_16 = 0xfffffffa;
constexpr uint32_t MAGIC_1_2 = 0xfffffffb;

constexpr size_t WORD_SIZE = 8;
constexpr size_t INDEX_ENTRY_SIZE = 8; /* the offsets of a function's code and of its record */
constexpr size_t INLINED_CALL_SIZE = 16;
constexpr unsigned PCDATA_INLINE_INDEX = 2;
constexpr unsigned FUNCDATA_INLINE_TREE = 3;
constexpr unsigned PROBED_TREE_COUNT = 16;

/* Indices of the words of the table's header. */
enum go_header_word {
	HEADER_FUNCTION_COUNT = 1,
	HEADER_NAMES = 4, /* the first of the five offsets of subtables */
	HEADER_WORD_COUNT = 9,
};

/* Indices of the words of runtime.moduledata, which points to the header. */
enum go_module_word {
	MODULE_HEADER,
	MODULE_NAMES,
	MODULE_TEXT = 22,
	MODULE_FUNCTION_DATA = 40, /* in Go 1.20 to 1.26; later releases insert words before it */
	MODULE_WORD_COUNT = 56,
};

struct go_table_search {
	Elf *elf;
	struct bm_cursor image;
	uint64_t header_address;
	struct bm_cursor header; /* extends to the end of the section or segment */
	uint64_t module[MODULE_WORD_COUNT];
};

/* Returns at most size bytes of bytes from offset. */
static struct bm_cursor slice_bytes(struct bm_cursor bytes, uint64_t offset, uint64_t size)
{
	offset = MIN(offset, bytes.remaining);
	return bm_cursor_make(bytes.pos + offset, MIN(size, bytes.remaining - offset));
}

/* Returns the word with the given index; 0 if bytes ends before it. */
static uint64_t get_word(struct bm_cursor bytes, size_t index)
{
	bytes = slice_bytes(bytes, index * WORD_SIZE, WORD_SIZE);
	return bm_cursor_read_u64(&bytes);
}

/* Returns the 32-bit item with the given index; UINT32_MAX if bytes ends before it. */
static uint32_t get_item(struct bm_cursor bytes, uint64_t index)
{
	return index < bytes.remaining / 4 ? bm_load32(bytes.pos + 4 * index) : UINT32_MAX;
}

/* strings must be empty or end with a NUL. Returns NULL if offset is out of range. */
static const char *get_string(struct bm_cursor strings, uint32_t offset)
{
	return offset < strings.remaining ? (const char *)strings.pos + offset : nullptr;
}

/* Returns the bytes from address to the end of the segment that contains it. */
static struct bm_cursor get_bytes(const struct go_table_search *search, uint64_t address)
{
	GElf_Phdr segment;

	for (int i = 0; gelf_getphdr(search->elf, i, &segment); i++)
		if (segment.p_type == PT_LOAD && address - segment.p_vaddr < segment.p_filesz)
			return slice_bytes(slice_bytes(search->image, segment.p_offset, segment.p_filesz),
					   address - segment.p_vaddr, UINT64_MAX);
	return slice_bytes(search->image, 0, 0);
}

/* Sets *header to that of the first section called name that has contents. Returns false if there is none. */
static bool find_section(Elf *elf, const char *name, GElf_Shdr *header)
{
	size_t names_index = 0;

	elf_getshdrstrndx(elf, &names_index);
	for (Elf_Scn *section = nullptr; (section = elf_nextscn(elf, section));)
		if (gelf_getshdr(section, header) && header->sh_type != SHT_NOBITS &&
		    !strcmp(elf_strptr(elf, names_index, header->sh_name) ?: "", name))
			return true;
	return false;
}

/* Returns the first dynamic relocations with addends. In a PIE, lld stores pointers only there. */
static struct bm_cursor get_relocations(const struct go_table_search *search)
{
	GElf_Shdr header;

	if (!find_section(search->elf, ".rela.dyn", &header) && !find_section(search->elf, ".rela", &header))
		header = (GElf_Shdr){};
	return slice_bytes(search->image, header.sh_offset, header.sh_size);
}

/* Reads the next relocation without a symbol. Returns false at the end. */
static bool read_relocation(struct bm_cursor *relocations, uint64_t *address, uint64_t *value)
{
	for (bool has_symbol = true; has_symbol && !relocations->overrun;) {
		*address = bm_cursor_read_u64(relocations);
		has_symbol = ELF64_R_SYM(bm_cursor_read_u64(relocations));
		*value = bm_cursor_read_u64(relocations);
	}
	return !relocations->overrun;
}

/* Returns whether the bytes at address can be the header of a table of any version. */
static bool is_header(struct bm_cursor bytes)
{
	uint64_t word = get_word(bytes, 0);

	return (word & UINT64_C(0xfff8ffffffffff00)) == UINT64_C(0x08000000ffffff00) &&
	       word >> 48 & 7; /* the pc quantum */
}

/* Returns whether first and second can be the first words of runtime.moduledata. Sets the header of search if
 * it has none yet. */
static bool match_module(struct go_table_search *search, uint64_t first, uint64_t second)
{
	/* The names follow the header, after any alignment. */
	if (second - first - HEADER_WORD_COUNT * WORD_SIZE > 8 * WORD_SIZE || first % WORD_SIZE ||
	    (search->header_address && first != search->header_address))
		return false;

	struct bm_cursor header = get_bytes(search, first);

	if (!is_header(header) || get_word(header, HEADER_NAMES) != second - first)
		return false;
	if (!search->header_address) {
		search->header_address = first;
		search->header = header;
	}
	return true;
}

/* Returns the address of runtime.moduledata, or 0. */
static uint64_t find_module(struct go_table_search *search)
{
	struct bm_cursor relocations = get_relocations(search);
	uint64_t previous_address = 0, previous_value = 0;
	GElf_Phdr segment;

	for (uint64_t address, value; read_relocation(&relocations, &address, &value);) {
		if (address == previous_address + WORD_SIZE && match_module(search, previous_value, value))
			return previous_address;
		previous_address = address;
		previous_value = value;
	}
	/* The budget keeps the time linear if segments overlap. */
	size_t byte_budget = search->image.remaining;

	for (int i = 0; gelf_getphdr(search->elf, i, &segment); i++) {
		if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_W))
			continue;

		struct bm_cursor bytes =
			slice_bytes(search->image, segment.p_offset, MIN(segment.p_filesz, byte_budget));

		byte_budget -= bytes.remaining;
		for (size_t offset = -segment.p_vaddr % WORD_SIZE; offset + 2 * WORD_SIZE <= bytes.remaining;
		     offset += WORD_SIZE)
			if (match_module(search, bm_load64(bytes.pos + offset),
					 bm_load64(bytes.pos + offset + WORD_SIZE)))
				return segment.p_vaddr + offset;
	}
	return 0;
}

/* Fills search->module. Returns false if the binary has no runtime.moduledata for its header. */
static bool read_module(struct go_table_search *search)
{
	uint64_t start = find_module(search);
	struct bm_cursor bytes = get_bytes(search, start), relocations = get_relocations(search);

	for (size_t i = 0; start && i < MODULE_WORD_COUNT; i++)
		search->module[i] = get_word(bytes, i);
	for (uint64_t address, value; start && read_relocation(&relocations, &address, &value);)
		if (address - start < sizeof(search->module))
			search->module[(address - start) / WORD_SIZE] = value;
	return start;
}

/* Returns false if the record or its offsets are out of range. */
static bool read_function(const struct bm_go_table *table, size_t index, struct bm_go_function *function)
{
	uint32_t start = get_item(table->records, 2 * index), end = get_item(table->records, 2 * index + 2);
	struct bm_cursor record =
		slice_bytes(table->records, get_item(table->records, 2 * index + 1), UINT64_MAX);
	bool is_consistent = bm_cursor_read_u32(&record) == start && start <= end;

	*function = (struct bm_go_function){ table->text_start + start, table->text_start + end,
					     .name = get_string(table->names, bm_cursor_read_u32(&record)) };
	bm_cursor_read_array(&record, 2, 4); /* args, deferreturn */
	function->sp_table = bm_cursor_read_u32(&record);
	function->file_table = bm_cursor_read_u32(&record);
	function->line_table = bm_cursor_read_u32(&record);

	uint32_t pcdata_count = bm_cursor_read_u32(&record);

	function->first_file = bm_cursor_read_u32(&record);
	function->start_line = bm_cursor_read_u32(&record);
	function->id = bm_cursor_read_u8(&record);
	function->flags = bm_cursor_read_u8(&record);
	bm_cursor_read_u8(&record);

	uint64_t funcdata_count = bm_cursor_read_u8(&record);

	function->inline_table =
		pcdata_count > PCDATA_INLINE_INDEX ? get_item(record, PCDATA_INLINE_INDEX) : 0;
	function->inline_tree = funcdata_count > FUNCDATA_INLINE_TREE
					? get_item(record, (uint64_t)pcdata_count + FUNCDATA_INLINE_TREE)
					: UINT32_MAX;
	bm_cursor_read_array(&record, pcdata_count + funcdata_count, 4);
	return is_consistent && !record.overrun && function->name &&
	       MAX(MAX(function->sp_table, function->file_table),
		   MAX(function->line_table, function->inline_table)) < table->pc_tables.remaining;
}

struct bm_go_function bm_go_table_get_function(const struct bm_go_table *table, size_t index)
{
	struct bm_go_function function;

	read_function(table, index, &function);
	return function;
}

bool bm_go_table_find_function(const struct bm_go_table *table, uint64_t address,
			       struct bm_go_function *function)
{
	size_t low = 0, high = table->function_count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (table->text_start + get_item(table->records, 2 * middle) <= address)
			low = middle + 1;
		else
			high = middle;
	}
	return low && read_function(table, low - 1, function) && address < function->end;
}

const char *bm_go_table_get_file(const struct bm_go_table *table, const struct bm_go_function *function,
				 int32_t index)
{
	return index < 0 ? nullptr
			 : get_string(table->file_names,
				      get_item(table->unit_files,
					       (uint64_t)function->first_file + (uint32_t)index));
}

bool bm_go_table_read_call(const struct bm_go_table *table, const struct bm_go_function *function,
			   uint32_t index, struct bm_go_inlined_call *call)
{
	struct bm_cursor item = slice_bytes(
		table->function_data, function->inline_tree + index * INLINED_CALL_SIZE, INLINED_CALL_SIZE);

	call->id = bm_cursor_read_u8(&item);

	uint64_t padding = bm_cursor_read_uint(&item, 3);

	call->name = get_string(table->names, bm_cursor_read_u32(&item));
	call->call_address = function->start + bm_cursor_read_u32(&item);
	call->start_line = bm_cursor_read_u32(&item);
	return !item.overrun && !padding && function->inline_tree != UINT32_MAX &&
	       call->call_address < function->end && call->name &&
	       (call->name == (const char *)table->names.pos || !call->name[-1]);
}

struct bm_go_pc_reader bm_go_pc_reader_make(const struct bm_go_table *table,
					    const struct bm_go_function *function, uint32_t offset)
{
	return (struct bm_go_pc_reader){ .start = function->start,
					 .end = offset ? function->start : function->end,
					 .value = -1,
					 .bytes = slice_bytes(table->pc_tables, offset, UINT64_MAX),
					 .function_start = function->start,
					 .function_end = function->end,
					 .quantum = table->pc_quantum };
}

bool bm_go_pc_reader_advance(struct bm_go_pc_reader *reader)
{
	if (reader->end == reader->function_end)
		return false;

	uint32_t delta = (uint32_t)bm_cursor_read_uleb128(&reader->bytes);

	if (!delta && reader->end != reader->function_start)
		return false;

	uint64_t size = bm_multiply_sat(bm_cursor_read_uleb128(&reader->bytes), reader->quantum);

	reader->bytes.overrun |= !size || size > reader->function_end - reader->end;
	reader->value = (int32_t)((uint32_t)reader->value + (delta >> 1 ^ -(delta & 1)));
	reader->start = reader->end;
	reader->end += size;
	return !reader->bytes.overrun;
}

static int check_version(struct bm_cursor header, const char *path, struct bm_error *err)
{
	uint32_t magic = bm_cursor_read_u32(&header);

	if (magic == MAGIC_1_18 || magic == MAGIC_1_16 || magic == MAGIC_1_2)
		return bm_fail(err, -ENOTSUP,
			       "%s: .gopclntab has version 0x%08" PRIx32
			       ", from before Go 1.20; build with a newer Go",
			       path, magic);
	if (magic != MAGIC_1_20)
		return bm_fail(err, -ENODATA,
			       "%s: .gopclntab has the unknown version 0x%08" PRIx32 "; expected 0x%08" PRIx32
			       ", as in Go 1.20 and later",
			       path, magic, MAGIC_1_20);
	return 0;
}

/* Shortens strings to end with a NUL. */
static void trim_strings(struct bm_cursor *strings)
{
	while (strings->remaining && strings->pos[strings->remaining - 1])
		strings->remaining--;
}

static int read_header(struct bm_go_table *table, struct bm_cursor header, const char *path,
		       struct bm_error *err)
{
	struct bm_cursor *subtables[] = { &table->names, &table->unit_files, &table->file_names,
					  &table->pc_tables, &table->records };
	uint64_t end = header.remaining;

	if (!is_header(header) || header.remaining < HEADER_WORD_COUNT * WORD_SIZE)
		return bm_fail(err, -ENODATA, "%s: .gopclntab is damaged: its header is invalid", path);
	table->pc_quantum = (uint8_t)(get_word(header, 0) >> 48);
	for (size_t i = BM_COUNT(subtables); i--;) {
		uint64_t start = get_word(header, HEADER_NAMES + i);

		if (start > end)
			return bm_fail(err, -ENODATA,
				       "%s: .gopclntab is damaged: subtable %zu starts at offset 0x%" PRIx64
				       ", after its end at 0x%" PRIx64,
				       path, i, start, end);
		*subtables[i] = slice_bytes(header, start, end - start);
		end = start;
	}
	trim_strings(&table->names);
	trim_strings(&table->file_names);
	table->function_count = get_word(header, HEADER_FUNCTION_COUNT);
	if (!table->function_count || table->function_count >= table->records.remaining / INDEX_ENTRY_SIZE)
		return bm_fail(err, -ENODATA, "%s: .gopclntab is damaged: it cannot hold %zu functions", path,
			       table->function_count);
	return 0;
}

/* Also sets table->wrapper_id, which is the greatest ID in every release. */
static int check_functions(struct bm_go_table *table, const struct go_table_search *search, const char *path,
			   struct bm_error *err)
{
	uint64_t text_size = get_bytes(search, table->text_start).remaining;
	struct bm_go_function function;

	for (size_t i = 0; i < table->function_count; i++) {
		if (!read_function(table, i, &function) || !function.start || function.end < function.start ||
		    function.end - table->text_start > text_size + 1)
			return bm_fail(err, -ENODATA,
				       "%s: .gopclntab is damaged: the record of function %zu is invalid",
				       path, i);
		table->wrapper_id = MAX(table->wrapper_id, function.id);
	}
	return 0;
}

/* Returns whether table->function_data has valid roots for the first inline trees. */
static bool has_inline_trees(const struct bm_go_table *table)
{
	unsigned tree_count = 0;

	for (size_t i = 0; i < table->function_count && tree_count < PROBED_TREE_COUNT; i++) {
		struct bm_go_function function = bm_go_table_get_function(table, i);
		struct bm_go_inlined_call call;

		if (function.inline_tree == UINT32_MAX)
			continue;
		if (!bm_go_table_read_call(table, &function, 0, &call))
			return false;
		tree_count++;
	}
	return true;
}

/* The version in the header does not change with the layout of runtime.moduledata, so this tries each word
 * that can be the pointer. */
static int find_function_data(struct bm_go_table *table, const struct go_table_search *search,
			      const char *path, struct bm_error *err)
{
	for (size_t i = MODULE_FUNCTION_DATA; i < MODULE_WORD_COUNT; i++) {
		table->function_data = get_bytes(search, search->module[i]);
		if (has_inline_trees(table))
			return 0;
	}
	return bm_fail(
		err, -ENODATA,
		"%s: .gopclntab is damaged, or from an unknown Go release: its inline trees were not found",
		path);
}

static int read_table(struct bm_go_table *table, Elf *elf, const char *path, struct bm_error *err)
{
	struct go_table_search search = { .elf = elf };
	GElf_Shdr section;
	GElf_Ehdr file_header;
	bool has_section = find_section(elf, ".gopclntab", &section) ||
			   find_section(elf, ".data.rel.ro.gopclntab", &section);

	/* An external linker merges the table of a PIE into another section. */
	if ((!has_section && !find_section(elf, ".go.buildinfo", &section)) ||
	    !gelf_getehdr(elf, &file_header) || file_header.e_type == ET_REL)
		return 0;
	if (file_header.e_ident[EI_CLASS] != ELFCLASS64 || file_header.e_ident[EI_DATA] != ELFDATA2LSB)
		return bm_fail(err, -ENOTSUP, "%s: .gopclntab is not for a 64-bit little-endian target",
			       path);
	search.image.pos = (const uint8_t *)elf_rawfile(elf, &search.image.remaining);
	if (has_section) {
		search.header_address = section.sh_addr;
		search.header = slice_bytes(search.image, section.sh_offset, section.sh_size);
	}

	bool has_module = read_module(&search);

	if (!has_section && !has_module)
		return bm_fail(err, -ENOTSUP, "%s: this Go binary has no .gopclntab of Go 1.20 or later",
			       path);

	int rc = check_version(search.header, path, err) ?: read_header(table, search.header, path, err);

	if (!rc && !has_module)
		return bm_fail(err, -ENODATA, "%s: .gopclntab is damaged: no runtime.moduledata refers to it",
			       path);
	table->text_start = search.module[MODULE_TEXT];
	rc = rc ?: check_functions(table, &search, path, err);
	return rc ?: find_function_data(table, &search, path, err);
}

int bm_go_table_open(struct bm_go_table *table, Elf *elf, const char *path, struct bm_error *err)
{
	*table = (struct bm_go_table){};

	int rc = read_table(table, elf, path, err);

	if (rc)
		*table = (struct bm_go_table){};
	return rc;
}
