#include "exporter/disasm/jump_targets.h"

#include "common/error.h"

constexpr size_t TABLE_ENTRY_COUNT_MAX = 1 << 16; /* Compilers split larger switches. */
/* The distances in bytes from an indirect jump at which the load of its table entry, and the computation of
 * the table's address, are searched for. */
constexpr uint64_t ENTRY_LOAD_DISTANCE_MAX = 64;
constexpr uint64_t TABLE_LOAD_DISTANCE_MAX = 1 << 16;

/* Requests the fragments that a function jumps into and, if it has an indirect jump, the next function: a
 * jump table ends only where the next table starts, which may belong to that function. */
static void request_related_functions(struct bm_disasm *disasm)
{
	bm_vec_each(function, &disasm->functions) {
		struct bm_function_body *body = bm_disasm_get_body(disasm, function);

		bm_vec_each(entry, &body->external_targets) {
			const struct bm_function *other = bm_disasm_find_function(disasm, nullptr, *entry);

			if (other && (other->start != *entry || bm_function_is_fragment(other)))
				bm_disasm_get_body(disasm, other)->is_requested = true;
		}
		if (body->has_indirect_jump)
			body[1].is_requested = true;
	}
}

/* Labels the targets of the jump table at address table. 4-byte entries are relative to table; 8-byte entries
 * are absolute. The table ends at or before the next address in references. Returns false if out of memory.
 */
static bool label_table_targets(struct bm_disasm *disasm, const struct bm_function *function, uint64_t table,
				size_t entry_size, const struct bm_rows *references)
{
	size_t next = bm_vec_rank(references, site.address, table + 1);
	uint64_t limit = next < references->count ? references->items[next].site.address : UINT64_MAX;
	struct bm_cursor entries =
		bm_elf_get_bytes(disasm->file, table, MIN(limit - table, TABLE_ENTRY_COUNT_MAX * entry_size));
	auto targets = &bm_disasm_get_body(disasm, function)->table_targets;
	size_t first = targets->count;

	while (entries.remaining >= entry_size) {
		uint64_t target = entry_size == 4 ? table + (uint64_t)(int32_t)bm_cursor_read_u32(&entries)
						  : bm_cursor_read_u64(&entries);
		const struct bm_function *owner = bm_disasm_find_function(disasm, function, target);
		uint8_t *flags = bm_disasm_get_flags(disasm, owner, target);

		if (target == function->end ||
		    (owner != function &&
		     (bm_function_is_fragment(owner) || (owner && bm_function_is_fragment(function)))))
			continue;
		if (owner != function || !(*flags & BM_BYTE_INSN))
			break;
		if (!bm_vec_push(targets, (struct bm_table_target){ target, table }))
			return false;
	}
	/* A single matching entry may be unrelated data. */
	if (targets->count == first + 1)
		targets->count = first;
	for (size_t i = first; i < targets->count; i++)
		*bm_disasm_get_flags(disasm, function, targets->items[i].address) |= BM_BYTE_LABEL;
	return true;
}

static int compare_targets(const void *left, const void *right)
{
	const struct bm_table_target *a = left, *b = right;

	return bm_compare_u64(a->address, b->address) ?: bm_compare_u64(a->table, b->table);
}

static bool label_all_tables(struct bm_disasm *disasm)
{
	struct bm_function_body *end = disasm->bodies + disasm->functions.count;
	struct bm_rows references;
	size_t count = 0;
	bool ok = true;

	for (struct bm_function_body *body = disasm->bodies; body < end; body++)
		count += body->taken_addresses.count + body->indexed_tables.count;
	if (!bm_rows_init(&references, count))
		return false;
	for (struct bm_function_body *body = disasm->bodies; body < end; body++) {
		bm_vec_each(address, &body->taken_addresses)
			references.items[references.count++].site.address = *address;
		bm_vec_each(address, &body->indexed_tables)
			references.items[references.count++].site.address = *address;
	}
	bm_rows_combine(&references, 1);
	bm_vec_each(function, &disasm->functions) {
		struct bm_function_body *body = bm_disasm_get_body(disasm, function);

		if (!body->byte_flags || !body->has_indirect_jump)
			continue;
		bm_vec_each(table, &body->taken_addresses)
			ok = ok && label_table_targets(disasm, function, *table, 4, &references);
		bm_vec_each(table, &body->indexed_tables)
			ok = ok && label_table_targets(disasm, function, *table, 8, &references);
		bm_vec_sort(&body->table_targets, compare_targets);
	}
	bm_rows_free(&references);
	return ok;
}

int bm_disasm_find_jump_targets(struct bm_disasm *disasm, unsigned threads, struct bm_error *err)
{
	int rc = bm_disasm_decode(disasm, threads, err);

	if (!rc)
		request_related_functions(disasm);
	rc = rc ?: bm_disasm_decode(disasm, threads, err);
	if (rc)
		return rc;
	if (disasm->decoder.is_x86 && !label_all_tables(disasm))
		return bm_fail_memory(err);
	for (size_t i = 0; i < disasm->functions.count; i++) {
		bm_vec_each(entry, &disasm->bodies[i].external_targets) {
			uint8_t *flags = bm_disasm_find_flags(disasm, *entry);

			if (flags)
				*flags |= BM_BYTE_LABEL | BM_BYTE_ENTRY;
		}
	}
	return 0;
}

/* Returns the base register of the "movslq (base,index,4)" shortly before offset, or -1. */
static int find_table_register(const uint8_t *code, const uint8_t *byte_flags, uint64_t offset)
{
	for (uint64_t i = offset; i-- && offset - i <= ENTRY_LOAD_DISTANCE_MAX;) {
		if ((byte_flags[i] & BM_BYTE_KIND_MASK) >= BM_INSN_CALL)
			break;
		if (byte_flags[i] & BM_BYTE_INSN && offset - i >= 4 && (code[i] & 0xf8) == 0x48 &&
		    code[i + 1] == 0x63 && (code[i + 2] & 7) == 4 && code[i + 3] >> 6 == 2)
			return (code[i] & 1) << 3 | (code[i + 3] & 7);
	}
	return -1;
}

uint64_t bm_disasm_find_table(const struct bm_disasm *disasm, const struct bm_function *function,
			      uint64_t jump)
{
	const uint8_t *byte_flags = bm_disasm_get_body(disasm, function)->byte_flags;
	struct bm_insn insn = bm_disasm_get_insn(disasm, function, jump);
	uint64_t size = function->end - function->start, offset = jump - function->start;
	const uint8_t *code = bm_elf_get_bytes(disasm->file, function->start, size).pos;

	if (insn.is_indexed || !disasm->decoder.is_x86)
		return insn.is_indexed ? insn.operand : 0;

	int base = find_table_register(code, byte_flags, offset);

	/* The lea may be hoisted out of a loop, and so lie anywhere in the function. */
	for (uint64_t distance = 1; base >= 0 && distance < MIN(size, TABLE_LOAD_DISTANCE_MAX); distance++) {
		uint64_t i = offset >= distance ? offset - distance : offset + size - distance;

		if (byte_flags[i] & BM_BYTE_INSN && size - i >= 3 && (code[i] & 0xfb) == 0x48 &&
		    code[i + 1] == 0x8d && code[i + 2] == ((base & 7) << 3 | 5) &&
		    (code[i] >> 2 & 1) == base >> 3)
			return bm_disasm_get_insn(disasm, function, function->start + i).operand;
	}
	return 0;
}
