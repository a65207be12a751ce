#include "collector/stack/unwind_table.h"

#include "collector/stack/frame_info.h"
#include "collector/stack/go_frames.h"
#include "common/hash_map.h"
#include "common/util.h"
#include "common/vec.h"

#include <gelf.h>
#include <sys/auxv.h>
#include <unistd.h>

constexpr size_t CACHED_RULES_MAX = 1 << 18;
constexpr size_t SECTION_SIZE_MAX = 256 * BM_MIB;
constexpr size_t CODE_MARGIN = 8; /* bytes read before and after an offset */
/* Keeps a cached rule from being 0. No valid rule has this bit, the highest of is_return_address. */
constexpr uint64_t CACHED_FLAG = UINT64_C(1) << 63;
static_assert(sizeof(struct bm_unwind_rule) == sizeof(uint64_t));

struct bm_unwind_table {
	int fd;
	bool is_loaded, is_used;
	bm_bytes vdso; /* a copy, because libelf needs a writable image */
	Elf *elf;
	struct bm_frame_info frame_info;
	bm_go_frames go_frames;
	BM_VEC(GElf_Phdr) segments; /* the executable ones; empty unless the file is for x86-64 */
	struct bm_hash_map rules;   /* keyed by twice the offset, plus 1 for a caller's rule */
};

struct bm_unwind_table *bm_unwind_table_new(int fd)
{
	struct bm_unwind_table *table = calloc(1, sizeof(*table));

	if (table)
		table->fd = fd;
	else if (fd >= 0)
		close(fd);
	return table;
}

static void unload_table(struct bm_unwind_table *table)
{
	bm_frame_info_free(&table->frame_info);
	elf_end(table->elf);
	bm_vec_free(&table->vdso);
	bm_vec_free(&table->go_frames);
	bm_vec_free(&table->segments);
	bm_hash_map_free(&table->rules);
	*table = (struct bm_unwind_table){ .fd = table->fd };
}

void bm_unwind_table_free(struct bm_unwind_table *table)
{
	if (!table)
		return;
	unload_table(table);
	if (table->fd >= 0)
		close(table->fd);
	free(table);
}

void bm_unwind_table_evict_if_idle(struct bm_unwind_table *table)
{
	if (!table->is_used)
		unload_table(table);
	table->is_used = false;
}

/* Every 64-bit process has the same vDSO as this one. It ends with its section headers. */
static Elf *open_vdso(bm_bytes *copy)
{
	const Elf64_Ehdr *header = (const void *)getauxval(AT_SYSINFO_EHDR);
	size_t size = header ? header->e_shoff + (size_t)header->e_shnum * header->e_shentsize : 0;

	return size && bm_vec_append(copy, header, size) ? elf_memory((char *)copy->items, size) : nullptr;
}

/* libelf reads a whole section at once, so this checks its size first. Returns NULL on failure. */
static Elf_Data *read_section(Elf_Scn *section)
{
	GElf_Shdr header;
	Elf_Data *data = gelf_getshdr(section, &header) && header.sh_size <= SECTION_SIZE_MAX
				 ? elf_rawdata(section, nullptr)
				 : nullptr;

	return data && data->d_buf ? data : nullptr;
}

static void load_frame_info(struct bm_unwind_table *table)
{
	static const char name[] = ".eh_frame";
	size_t names_index = 0;
	GElf_Shdr header;

	elf_getshdrstrndx(table->elf, &names_index);

	const Elf_Data *names = read_section(elf_getscn(table->elf, names_index)), *data;

	for (Elf_Scn *section = nullptr; names && (section = elf_nextscn(table->elf, section));) {
		if (!gelf_getshdr(section, &header) || header.sh_name + sizeof(name) > names->d_size ||
		    memcmp((const char *)names->d_buf + header.sh_name, name, sizeof(name)) != 0)
			continue;
		data = read_section(section);
		if (data)
			bm_frame_info_init(&table->frame_info, bm_cursor_make(data->d_buf, data->d_size),
					   header.sh_addr);
		return;
	}
}

static void load_table(struct bm_unwind_table *table)
{
	GElf_Ehdr header;
	GElf_Phdr segment;

	table->is_loaded = true;
	elf_version(EV_CURRENT);
	/* A mapping would outlive the process, and truncating the file would then raise SIGBUS in the
	 * collector. */
	table->elf = table->fd < 0 ? open_vdso(&table->vdso) : elf_begin(table->fd, ELF_C_READ, nullptr);
	if (!gelf_getehdr(table->elf, &header) || header.e_machine != EM_X86_64 ||
	    header.e_ident[EI_CLASS] != ELFCLASS64)
		return;
	for (int i = 0; i < header.e_phnum && gelf_getphdr(table->elf, i, &segment); i++)
		if (segment.p_type == PT_LOAD && segment.p_flags & PF_X &&
		    !bm_vec_push(&table->segments, segment))
			return;
	load_frame_info(table);
	if (table->fd >= 0)
		bm_go_frames_read(table->fd, &table->go_frames);
}

/* Sets *address to the link-time address of the file offset. Returns false if that is not in code. */
static bool find_address(const struct bm_unwind_table *table, uint64_t offset, uint64_t *address)
{
	bm_vec_each(segment, &table->segments) {
		*address = offset - segment->p_offset + segment->p_vaddr;
		if (offset - segment->p_offset < segment->p_filesz)
			return true;
	}
	return false;
}

/* Reads the bytes around offset. Those beyond the end of the file are 0. */
static void read_code(const struct bm_unwind_table *table, uint64_t offset, uint8_t code[2 * CODE_MARGIN])
{
	uint64_t start = offset - CODE_MARGIN;

	memset(code, 0, 2 * CODE_MARGIN);
	if (start < table->vdso.count)
		memcpy(code, table->vdso.items + start, MIN(2 * CODE_MARGIN, table->vdso.count - start));
	else if (table->fd >= 0 && pread(table->fd, code, 2 * CODE_MARGIN, (off_t)start) < 0)
		memset(code, 0, 2 * CODE_MARGIN);
}

/* Returns the length of the instruction at code if it is an indirect call without a prefix, else 0. */
static size_t get_indirect_call_length(const uint8_t *code)
{
	unsigned mode = code[1] >> 6, base = code[1] & 7;
	bool has_index_byte = mode != 3 && base == 4;

	if (code[0] != 0xff || (code[1] >> 3 & 7) != 2)
		return 0;
	if (has_index_byte)
		base = code[2] & 7;
	return 2u + has_index_byte + (mode == 1 ? 1 : mode == 2 || (mode == 0 && base == 5) ? 4 : 0);
}

/* Returns whether the bytes before end, at least 7, end with a call instruction. */
static bool follows_call(const uint8_t *end)
{
	for (size_t length = 2; length <= 7; length++)
		if (get_indirect_call_length(end - length) == length)
			return true;
	return end[-5] == 0xe8;
}

/* Returns the rule for the jump of a PLT stub at code. Linkers describe stubs with an expression, or not at
 * all. */
static struct bm_unwind_rule get_stub_rule(const uint8_t *code)
{
	/* The first stub pushes a second word before it jumps to the dynamic linker. */
	bool is_resolver_stub = code[-6] == 0xff && code[-5] == 0x35;

	code += memcmp(code, "\xf3\x0f\x1e\xfa", 4) ? 0 : 4; /* ENDBR64 */
	code += *code == 0xf2;				     /* BND */
	if (code[0] != 0xff || code[1] != 0x25)
		return (struct bm_unwind_rule){};
	return (struct bm_unwind_rule){ .cfa_offset = is_resolver_stub ? 24 : 8,
					.base = BM_BASE_STACK_POINTER };
}

static struct bm_unwind_rule compute_rule(struct bm_unwind_table *table, uint64_t offset, bool is_caller)
{
	struct bm_unwind_rule rule = {};
	uint8_t code[2 * CODE_MARGIN];
	uint64_t address;

	/* A call that does not return can be the last instruction of its function. */
	if (!find_address(table, offset - is_caller, &address))
		return rule;
	if (!bm_frame_info_find_rule(&table->frame_info, address, &rule))
		rule = bm_go_frames_get_rule(&table->go_frames, address, is_caller);
	if (!is_caller && rule.base != BM_BASE_UNKNOWN)
		return rule;
	read_code(table, offset, code);
	if (!is_caller)
		return get_stub_rule(code + CODE_MARGIN);
	rule.is_return_address |= follows_call(code + CODE_MARGIN);
	return rule;
}

static struct bm_unwind_rule get_rule(struct bm_unwind_table *table, uint64_t offset, bool is_caller)
{
	union {
		uint64_t word;
		struct bm_unwind_rule rule;
	} cached = { bm_hash_map_get(&table->rules, 2 * offset + is_caller) };

	if (!cached.word) {
		if (table->rules.count >= CACHED_RULES_MAX)
			unload_table(table);
		if (!table->is_loaded)
			load_table(table);
		cached.rule = compute_rule(table, offset, is_caller);
		/* If allocation fails, the rule is computed again. */
		bm_hash_map_put(&table->rules, 2 * offset + is_caller, cached.word | CACHED_FLAG);
	}
	table->is_used = true;
	cached.word &= ~CACHED_FLAG;
	return cached.rule;
}

struct bm_unwind_rule bm_unwind_table_get_leaf_rule(struct bm_unwind_table *table, uint64_t offset)
{
	return get_rule(table, offset, false);
}

struct bm_unwind_rule bm_unwind_table_get_caller_rule(struct bm_unwind_table *table, uint64_t offset)
{
	return get_rule(table, offset, true);
}
