#include "exporter/optimize/input_check.h"

#include "common/error.h"
#include "common/util.h"

static bool has_segment(const struct bm_elf *file, GElf_Word type)
{
	GElf_Phdr segment;

	for (int i = 0; gelf_getphdr(file->elf, i, &segment); i++)
		if (segment.p_type == type)
			return true;
	return false;
}

static bool has_compressed_dwarf(const struct bm_elf *file)
{
	GElf_Shdr header;

	for (Elf_Scn *section = nullptr; (section = elf_nextscn(file->elf, section));) {
		const char *name = bm_elf_read_section_header(file, section, &header);

		if (bm_starts_with(name, ".zdebug_") ||
		    (bm_starts_with(name, ".debug_") && header.sh_flags & SHF_COMPRESSED))
			return true;
	}
	return false;
}

/* The symbol is undefined if the sanitizer's runtime is a shared object, so search the string table. */
static bool uses_address_sanitizer(const struct bm_elf *file)
{
	static constexpr char name[] = "\0__asan_init";
	GElf_Shdr header;
	const Elf_Data *names = elf_getdata(bm_elf_find_section(file, 0, ".strtab", &header), nullptr);

	return names && names->d_buf && memmem(names->d_buf, names->d_size, name, sizeof(name) - 1);
}

/* Returns why no build of this program is a valid input, or NULL. */
static const char *find_unsupported_kind(const struct bm_elf *file)
{
	const GElf_Ehdr *header = &file->header;

	if (header->e_type != ET_EXEC && header->e_type != ET_DYN)
		return "not an executable or a shared object; pass the output of the linker";
	if (header->e_ident[EI_CLASS] != ELFCLASS64 || header->e_ident[EI_DATA] != ELFDATA2LSB ||
	    (header->e_machine != EM_X86_64 && header->e_machine != EM_AARCH64))
		return "the architecture is not x86-64 or little-endian AArch64; use a compiler's profile format, such as `convert -f llvm`";
	if (bm_elf_has_section(file, ".go.buildinfo") || bm_elf_has_section(file, ".gopclntab"))
		return "a Go program, whose runtime tables BOLT does not update; use the Go compiler's -pgo option";
	if (bm_elf_has_section(file, "__ksymtab"))
		return "a Linux kernel, which needs other BOLT options; run llvm-bolt on the output of `convert -f bolt-fdata`";
	return nullptr;
}

/* Returns how this build must change to be a valid input, or NULL. */
static const char *find_build_defect(const struct bm_elf *file, bool updates_dwarf)
{
	if (bm_elf_is_bolt_output(file))
		return "already optimized by BOLT; pass the linker's output as BINARY, and name this file with -b if it was profiled";
	if (bm_elf_is_stripped(file))
		return "stripped, but BOLT needs the symbol table; pass the unstripped binary, linked with -Wl,--emit-relocs";
	if (!bm_elf_has_section(file, ".rela.text"))
		return "no relocations (.rela.text), which BOLT needs to move functions; link it with -Wl,--emit-relocs";
	if (uses_address_sanitizer(file))
		return "built with AddressSanitizer, which BOLT does not support; build it without -fsanitize=address";
	/* Such a program registers its original .eh_frame at startup, which does not cover the moved code. */
	if (bm_elf_has_section(file, ".gcc_except_table") && !has_segment(file, PT_GNU_EH_FRAME))
		return "no .eh_frame_hdr, so stack unwinding would abort in BOLT's output; link it with -Wl,--eh-frame-hdr";
	/* BOLT 16 to 22 parse the compressed bytes as DWARF, and do not terminate. */
	if (updates_dwarf && has_compressed_dwarf(file))
		return "compressed debug information, which BOLT cannot update; run `objcopy --decompress-debug-sections` on it, or link it without -gz";
	return nullptr;
}

int bm_bolt_check_input(const struct bm_elf *file, bool updates_dwarf, struct bm_error *err)
{
	const char *reason = find_unsupported_kind(file) ?: find_build_defect(file, updates_dwarf);

	return reason ? bm_fail(err, -ENOEXEC, "%s: %s", file->path, reason) : 0;
}
