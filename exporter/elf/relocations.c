#include "exporter/elf/relocations.h"

#include "common/util.h"

/* Returns the number of bytes that a relocation of type sets to an absolute value; 0 for any other type. */
static size_t get_field_size(const struct bm_elf *file, uint64_t type)
{
	bool is_arm = file->header.e_machine == EM_AARCH64;

	if (type == (is_arm ? R_AARCH64_ABS64 : R_X86_64_64))
		return sizeof(uint64_t);
	return type == (is_arm ? R_AARCH64_ABS32 : R_X86_64_32) ? sizeof(uint32_t) : 0;
}

void bm_elf_apply_relocations(const struct bm_elf *file, Elf_Scn *section, uint8_t *bytes, size_t size)
{
	GElf_Shdr header;
	GElf_Rela relocation;
	GElf_Sym symbol;
	size_t text_index = elf_ndxscn(bm_elf_find_section(file, 0, ".text", &header));

	for (Elf_Scn *table = nullptr; (table = elf_nextscn(file->elf, table));) {
		if (!gelf_getshdr(table, &header) || header.sh_type != SHT_RELA ||
		    header.sh_info != elf_ndxscn(section))
			continue;

		Elf_Data *data = elf_getdata(table, nullptr);
		Elf_Data *symbols = elf_getdata(elf_getscn(file->elf, header.sh_link), nullptr);

		for (int i = 0; gelf_getrela(data, i, &relocation); i++) {
			size_t field_size = get_field_size(file, GELF_R_TYPE(relocation.r_info));

			if (!gelf_getsym(symbols, (int)GELF_R_SYM(relocation.r_info), &symbol) ||
			    bm_add_sat(relocation.r_offset, field_size) > size)
				continue;

			uint64_t value = symbol.st_value + (uint64_t)relocation.r_addend +
					 (symbol.st_shndx == text_index ? file->text_address : 0);

			memcpy(bytes + relocation.r_offset, &value, field_size);
		}
	}
}
