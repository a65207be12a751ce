#include "exporter/dwarf/sections.h"

#include "common/error.h"
#include "common/parallel.h"
#include "common/util.h"
#include "exporter/elf/relocations.h"

#include <stdio.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

constexpr int COMPRESS_ZSTD = 2;
/* Real debug information compresses by a factor of 3 to 10, so a larger ch_size is rejected as
 * corrupt. */
constexpr int COMPRESSION_RATIO_MAX = 1024;
constexpr int NAME_SIZE = 24;
constexpr int DEBUG_SUP_HEADER_SIZE = 3; /* version, is_supplementary */

static const char section_names[BM_DWARF_SECTIONS + 1][NAME_SIZE] = {
	[BM_DWARF_INFO] = ".debug_info",	 [BM_DWARF_ABBREV] = ".debug_abbrev",
	[BM_DWARF_STR] = ".debug_str",		 [BM_DWARF_STR_OFFSETS] = ".debug_str_offsets",
	[BM_DWARF_ADDR] = ".debug_addr",	 [BM_DWARF_LINE] = ".debug_line",
	[BM_DWARF_LINE_STR] = ".debug_line_str", [BM_DWARF_RANGES] = ".debug_ranges",
	[BM_DWARF_RNGLISTS] = ".debug_rnglists", [BM_DWARF_CU_INDEX] = ".debug_cu_index",
	[BM_DWARF_SECTIONS] = ".shstrtab",
};

struct bm_cursor bm_dwarf_slice(struct bm_cursor section, uint64_t offset, uint64_t size)
{
	if (!bm_cursor_read_array(&section, offset, 1))
		return (struct bm_cursor){};
	return bm_cursor_make(section.pos, MIN(section.remaining, size));
}

bool bm_dwarf_is_present(const struct bm_elf *file)
{
	GElf_Shdr header;

	return (bm_elf_find_section(file, 0, ".debug_info", &header) ||
		bm_elf_find_section(file, 0, ".zdebug_info", &header)) &&
	       header.sh_type != SHT_NOBITS;
}

const struct bm_elf *bm_dwarf_find_file(const struct bm_elf *binary)
{
	if (bm_dwarf_is_present(binary))
		return binary;
	return binary->debug && bm_dwarf_is_present(binary->debug) ? binary->debug : nullptr;
}

bool bm_dwarf_find_package(const struct bm_elf *file, char path[PATH_MAX])
{
	char real_path[PATH_MAX];

	for (; file; file = file->debug)
		if (realpath(file->path, real_path) &&
		    snprintf(path, PATH_MAX, "%s.dwp", real_path) < PATH_MAX && !access(path, F_OK))
			return true;
	return false;
}

static struct bm_cursor get_section_bytes(const struct bm_elf *file, const GElf_Shdr *header)
{
	return bm_dwarf_slice(file->image, header->sh_offset,
			      header->sh_type == SHT_NOBITS ? 0 : header->sh_size);
}

const char *bm_dwarf_get_supplement(const struct bm_elf *file, struct bm_build_id *id)
{
	GElf_Shdr header;
	bool is_standard = bm_elf_find_section(file, 0, ".debug_sup", &header);

	if (!is_standard && !bm_elf_find_section(file, 0, ".gnu_debugaltlink", &header))
		return nullptr;

	struct bm_cursor link = get_section_bytes(file, &header);

	bm_cursor_read_array(&link, is_standard ? DEBUG_SUP_HEADER_SIZE : 0, 1);

	const char *path = link.remaining ? (const char *)link.pos : nullptr;

	if (!path || !bm_cursor_read_array(&link, strnlen(path, link.remaining) + 1, 1))
		return nullptr;
	if (is_standard)
		bm_cursor_read_uleb128(&link);
	*id = bm_build_id_make(link.pos, link.remaining);
	return path;
}

struct section_reader {
	struct bm_dwarf_sections *sections;
	GElf_Chdr compression[BM_DWARF_SECTIONS]; /* ch_type is 0 if the section is uncompressed */
	Elf_Scn *handles[BM_DWARF_SECTIONS];
};

/* Maps ".zdebug_str" and ".debug_str.dwo" to the kind of ".debug_str". Returns BM_DWARF_SECTIONS for an
 * unknown name. */
static size_t get_section_kind(const char *name)
{
	const char *base_name = name + 1 + bm_starts_with(name, ".z");

	for (size_t kind = 0; *name && kind < BM_DWARF_SECTIONS; kind++) {
		size_t length = strlen(section_names[kind] + 1);

		if (bm_starts_with(base_name, section_names[kind] + 1) &&
		    (!base_name[length] || !strcmp(base_name + length, ".dwo")))
			return kind;
	}
	return BM_DWARF_SECTIONS;
}

static void add_section(struct section_reader *reader, Elf_Scn *section)
{
	const struct bm_elf *file = reader->sections->file;
	GElf_Shdr header;
	const char *name = bm_elf_read_section_header(file, section, &header);
	size_t kind = get_section_kind(name);

	if (kind == BM_DWARF_SECTIONS || header.sh_type == SHT_NOBITS)
		return;

	struct bm_cursor bytes = get_section_bytes(file, &header);

	/* Of several sections with this name, the last has the compile unit; the others have one type unit
	 * each. */
	GElf_Chdr *compression = memset(&reader->compression[kind], 0, sizeof(*compression));

	if (gelf_getchdr(section, compression)) {
		bm_cursor_read_array(&bytes, 1, gelf_fsize(file->elf, ELF_T_CHDR, 1, EV_CURRENT));
	} else if (bm_starts_with(name, ".z") && bm_cursor_read_array(&bytes, 1, strlen("ZLIB"))) {
		compression->ch_type = ELFCOMPRESS_ZLIB;
		compression->ch_size = __builtin_bswap64(bm_cursor_read_u64(&bytes));
	}
	reader->sections->data[kind] = bytes;
	reader->handles[kind] = section;
}

static int decompress_section(void *context, size_t kind, struct bm_error *err)
{
	struct section_reader *reader = context;
	const GElf_Chdr *compression = &reader->compression[kind];
	struct bm_cursor input = reader->sections->data[kind];
	uLongf size = compression->ch_size;

	if (!compression->ch_type)
		return 0;

	bool ok = size / COMPRESSION_RATIO_MAX <= input.remaining;
	void *buffer = reader->sections->buffers[kind] = ok ? malloc(size + 1) : nullptr;

	if (ok && !buffer)
		return bm_fail_memory(err);
	if (compression->ch_type == COMPRESS_ZSTD)
		ok = ok && ZSTD_decompress(buffer, size, input.pos, input.remaining) == size;
	else
		ok = ok && uncompress(buffer, &size, input.pos, input.remaining) == Z_OK;
	if (!ok)
		return bm_fail(err, -EBADMSG, "%s: the compressed section %s is corrupt",
			       reader->sections->file->path, section_names[kind]);
	reader->sections->data[kind] = bm_cursor_make(buffer, size);
	return 0;
}

/* In a kernel module, addresses and offsets into other sections are only in the relocations. */
static int relocate_sections(const struct section_reader *reader, struct bm_error *err)
{
	struct bm_dwarf_sections *sections = reader->sections;

	for (size_t kind = 0; sections->file->text_address && kind < BM_DWARF_SECTIONS; kind++) {
		if (!sections->data[kind].remaining)
			continue;

		uint8_t *bytes = bm_dwarf_make_writable(sections, kind);

		if (!bytes)
			return bm_fail_memory(err);
		bm_elf_apply_relocations(sections->file, reader->handles[kind], bytes,
					 sections->data[kind].remaining);
	}
	return 0;
}

int bm_dwarf_sections_read(struct bm_dwarf_sections *sections, const struct bm_elf *file, unsigned threads,
			   struct bm_error *err)
{
	struct section_reader reader = { .sections = sections };

	*sections = (struct bm_dwarf_sections){ .file = file };
	for (Elf_Scn *section = nullptr; (section = elf_nextscn(file->elf, section));)
		add_section(&reader, section);

	int rc = bm_parallel_try_for(threads, BM_DWARF_SECTIONS, decompress_section, &reader, err)
			 ?: relocate_sections(&reader, err);

	if (rc)
		bm_dwarf_sections_free(sections);
	return rc;
}

uint8_t *bm_dwarf_make_writable(struct bm_dwarf_sections *sections, enum bm_dwarf_section kind)
{
	struct bm_cursor *bytes = &sections->data[kind];

	if (!sections->buffers[kind] && (sections->buffers[kind] = malloc(bytes->remaining)))
		bytes->pos = memcpy(sections->buffers[kind], bytes->pos, bytes->remaining);
	return sections->buffers[kind];
}

void bm_dwarf_sections_free(struct bm_dwarf_sections *sections)
{
	for (size_t kind = 0; kind < BM_DWARF_SECTIONS; kind++)
		free(sections->buffers[kind]);
	*sections = (struct bm_dwarf_sections){};
}

/* An ELF image whose sections have one byte each, until override_section_data() redirects them. From elfutils
 * 0.189 on, libdw rejects sections created with elf_newscn(). */
struct stub_elf {
	Elf64_Ehdr header;
	Elf64_Shdr sections[BM_DWARF_SECTIONS + 2];
	char section_names[sizeof(section_names)];
};

static void fill_stub_elf(struct stub_elf *stub, const struct bm_dwarf_sections *sections)
{
	Elf64_Half count = 1;

	for (size_t kind = 0; kind <= BM_DWARF_SECTIONS; kind++) {
		bool is_strtab = kind == BM_DWARF_SECTIONS;

		if (is_strtab || sections->data[kind].remaining)
			stub->sections[count++] =
				(Elf64_Shdr){ .sh_name = (Elf64_Word)(kind * NAME_SIZE),
					      .sh_type = is_strtab ? SHT_STRTAB : SHT_PROGBITS,
					      .sh_offset = offsetof(struct stub_elf, section_names),
					      .sh_size = is_strtab ? sizeof(section_names) : 1 };
	}
	stub->header = (Elf64_Ehdr){
		.e_ident = { ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT },
		.e_shoff = offsetof(struct stub_elf, sections),
		.e_shentsize = sizeof(Elf64_Shdr),
		.e_shnum = count,
		.e_shstrndx = count - 1,
	};
	memcpy(stub->section_names, section_names, sizeof(section_names));
}

/* Makes libdw read bytes as the contents of section, without a copy. libelf has no API for this. It relies on
 * libelf returning the same Elf_Data descriptors on every call and never freeing the d_buf of an elf_memory()
 * image, and on libdw reading sections only through one of the two descriptors (which one depends on its
 * version). */
static bool override_section_data(Elf_Scn *section, struct bm_cursor bytes)
{
	Elf_Data *raw = elf_rawdata(section, nullptr), *data = elf_getdata(section, nullptr);

	if (!raw || !data)
		return false;
	raw->d_buf = data->d_buf = (void *)bytes.pos;
	raw->d_size = data->d_size = bytes.remaining;
	return true;
}

static Dwarf *open_handle(const struct bm_dwarf_sections *sections)
{
	struct stub_elf *stub = calloc(1, sizeof(*stub));

	if (!stub)
		return nullptr;
	fill_stub_elf(stub, sections);

	Elf *elf = elf_memory((char *)stub, sizeof(*stub));
	bool ok = elf;

	for (size_t kind = 0, index = 1; ok && kind < BM_DWARF_SECTIONS; kind++)
		ok = !sections->data[kind].remaining ||
		     override_section_data(elf_getscn(elf, index++), sections->data[kind]);

	Dwarf *dwarf = ok ? dwarf_begin_elf(elf, DWARF_C_READ, nullptr) : nullptr;

	if (!dwarf) {
		elf_end(elf);
		free(stub);
	}
	return dwarf;
}

static void close_handle(Dwarf *dwarf)
{
	Elf *elf = dwarf_getelf(dwarf);
	void *stub = elf ? elf_rawfile(elf, nullptr) : nullptr;

	dwarf_end(dwarf);
	elf_end(elf);
	free(stub);
}

Dwarf *bm_dwarf_open(const struct bm_dwarf_sections *sections)
{
	errno = 0;

	Dwarf *dwarf = open_handle(sections);

	if (!dwarf || !sections->supplement)
		return dwarf;

	struct bm_dwarf_sections supplement_sections = *sections->supplement;

	/* A supplementary file may have only strings, which libdw would reject as not DWARF. */
	if (!supplement_sections.data[BM_DWARF_LINE].remaining)
		supplement_sections.data[BM_DWARF_LINE] = supplement_sections.data[BM_DWARF_STR];

	Dwarf *supplement = open_handle(&supplement_sections);

	if (supplement)
		dwarf_setalt(dwarf, supplement);
	else
		close_handle(dwarf);
	return supplement ? dwarf : nullptr;
}

void bm_dwarf_close(Dwarf *dwarf)
{
	Dwarf *supplement = dwarf_getalt(dwarf);

	close_handle(dwarf);
	close_handle(supplement);
}
