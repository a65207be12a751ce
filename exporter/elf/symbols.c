#include "exporter/elf/symbols.h"

#include "common/error.h"
#include "common/go_table.h"

struct elf_symbol_table {
	Elf *elf;
	Elf_Data *data;
	size_t count;
	const char *strings, *last_nul; /* last_nul is NULL if there is no valid string table. */
	Elf_Scn *text_section; /* of a relocatable file, whose other symbols are skipped; else NULL */
	uint64_t text_address;
};

static struct elf_symbol_table get_symbol_table(const struct bm_elf *binary)
{
	const struct bm_elf *file = binary->debug ?: binary;
	GElf_Shdr header;
	Elf_Scn *section = bm_elf_find_section(file, bm_elf_is_stripped(file) ? SHT_DYNSYM : SHT_SYMTAB,
					       nullptr, &header);
	Elf_Data *data = section ? elf_getdata(section, nullptr) : nullptr;

	if (!data || !data->d_buf)
		return (struct elf_symbol_table){};

	Elf_Data *names = elf_getdata(elf_getscn(file->elf, header.sh_link), nullptr);
	struct elf_symbol_table table = { file->elf, data, .strings = names ? names->d_buf : nullptr };

	table.count = data->d_size / gelf_fsize(file->elf, ELF_T_SYM, 1, EV_CURRENT);
	table.last_nul = table.strings ? memrchr(table.strings, 0, names->d_size) : nullptr;
	table.text_address = file->text_address;
	if (file->header.e_type == ET_REL)
		table.text_section = bm_elf_find_section(file, 0, ".text", &header);
	return table;
}

static const char *get_symbol_name(const struct elf_symbol_table *table, const GElf_Sym *symbol)
{
	bool is_valid = table->last_nul && symbol->st_name <= table->last_nul - table->strings;

	return is_valid ? table->strings + symbol->st_name : "";
}

bool bm_symbols_find_address(const struct bm_elf *file, const char *name, uint64_t *address)
{
	struct elf_symbol_table table = get_symbol_table(file);
	GElf_Sym symbol;

	for (size_t i = 0; i < table.count && gelf_getsym(table.data, (int)i, &symbol); i++) {
		if (symbol.st_shndx != SHN_UNDEF && !strcmp(get_symbol_name(&table, &symbol), name)) {
			*address = symbol.st_value;
			return true;
		}
	}
	return false;
}

bool bm_symbols_read_sources(const struct bm_elf *file, bm_symbols *symbols)
{
	struct elf_symbol_table table = get_symbol_table(file);
	GElf_Sym symbol;

	for (uint32_t i = 0; i < table.count && gelf_getsym(table.data, (int)i, &symbol); i++)
		if (GELF_ST_TYPE(symbol.st_info) == STT_FILE &&
		    !bm_vec_push(symbols, (struct bm_symbol){ .name = get_symbol_name(&table, &symbol),
							      .table_index = i }))
			return false;
	return true;
}

/* Sets *out to the symbol at index. Returns false if bm_symbols_read() skips that symbol. */
static bool read_symbol(const struct elf_symbol_table *table, size_t index, struct bm_symbol *out)
{
	GElf_Shdr header = { .sh_flags = SHF_ALLOC };
	GElf_Sym symbol;

	if (!gelf_getsym(table->data, (int)index, &symbol) || symbol.st_shndx == SHN_UNDEF)
		return false;

	Elf_Scn *section = elf_getscn(table->elf, symbol.st_shndx);
	uint8_t type = GELF_ST_TYPE(symbol.st_info);

	gelf_getshdr(section, &header);
	*out = (struct bm_symbol){
		.address = symbol.st_value + table->text_address,
		.size = symbol.st_size,
		.section_end = bm_add_sat(header.sh_addr + table->text_address, header.sh_size),
		.name = get_symbol_name(table, &symbol),
		.table_index = (uint32_t)index,
		.section_index = symbol.st_shndx,
		.type = type,
		.is_local = GELF_ST_BIND(symbol.st_info) == STB_LOCAL,
		.is_in_code = header.sh_flags & SHF_EXECINSTR || type == STT_FUNC || type == STT_GNU_IFUNC,
	};
	/* Each section of a module starts at 0, and only .text has samples. */
	return type != STT_SECTION && type != STT_FILE && type != STT_TLS &&
	       (header.sh_flags & SHF_ALLOC || out->is_in_code) &&
	       (!table->text_section || section == table->text_section);
}

/* Opens the Go table of file if it has no symbol table. A Go binary that is too old is like any other
 * stripped binary. */
static int open_go_table(const struct bm_elf *file, struct bm_go_table *table, struct bm_error *err)
{
	*table = (struct bm_go_table){};

	int rc = bm_elf_is_stripped(file->debug ?: file) ? bm_go_table_open(table, file->elf, file->path, err)
							 : 0;

	return rc == -ENOTSUP ? 0 : rc;
}

static struct bm_symbol make_go_symbol(const struct bm_go_table *table, size_t index)
{
	struct bm_go_function function = bm_go_table_get_function(table, index);
	struct bm_go_pc_reader frame_sizes = bm_go_pc_reader_make(table, &function, function.sp_table);
	uint64_t end = function.end;

	/* Each table of a function ends before its padding. */
	while (bm_go_pc_reader_advance(&frame_sizes))
		end = frame_sizes.end;
	return (struct bm_symbol){ .address = function.start,
				   .size = end - function.start,
				   .section_end = function.end,
				   .name = function.name,
				   .type = STT_FUNC,
				   .is_in_code = true };
}

int bm_symbols_read(const struct bm_elf *file, bool only_functions, bm_symbols *symbols, struct bm_error *err)
{
	struct elf_symbol_table table = get_symbol_table(file);
	struct bm_go_table go_table;
	struct bm_symbol symbol;
	struct bm_rows order;
	int rc = open_go_table(file, &go_table, err);

	if (rc)
		return rc;

	/* The indices of the Go functions precede those of the ELF symbols. */
	size_t go_count = go_table.function_count;

	if (!bm_rows_init(&order, go_count + table.count))
		return bm_fail_memory(err);
	for (size_t i = 0; i < go_count; i++)
		order.items[order.count++] =
			(struct bm_row){ .order = { bm_go_table_get_function(&go_table, i).start, 0, i } };
	for (size_t i = 0; i < table.count; i++)
		if (read_symbol(&table, i, &symbol) && (!only_functions || symbol.type == STT_FUNC))
			order.items[order.count++] =
				(struct bm_row){ .order = { symbol.address, symbol.type != STT_FUNC,
							    go_count + i } };
	bm_rows_combine(&order, 1);
	rc = bm_vec_reserve(symbols, order.count) ? 0 : bm_fail_memory(err);
	for (size_t i = 0; !rc && i < order.count; i++) {
		size_t index = order.items[i].order.index;

		if (index < go_count)
			symbols->items[symbols->count++] = make_go_symbol(&go_table, index);
		else
			read_symbol(&table, index - go_count, &symbols->items[symbols->count++]);
	}
	bm_rows_free(&order);
	return rc;
}
