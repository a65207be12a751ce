#include "exporter/bolt/basic_blocks.h"

#include "exporter/elf/x86_extensions.h"

bool bm_bolt_blocks_build(struct bm_bolt_blocks *blocks, const struct bm_disasm *disasm,
			  const struct bm_function *function)
{
	const uint8_t *byte_flags = bm_disasm_get_body(disasm, function)->byte_flags;
	struct bm_bolt_block block = { .start = function->start, .last = function->start };
	uint8_t previous_flags = 0;

	blocks->count = 0;
	blocks->function = function;
	blocks->byte_flags = byte_flags;
	blocks->x86_code =
		disasm->decoder.is_x86 ? bm_elf_get_bytes(disasm->file, function->start, 1).pos : nullptr;
	for (uint64_t address = function->start; address < function->end; address++) {
		uint8_t flags = *byte_flags++;

		if (!(flags & BM_BYTE_INSN))
			continue;

		/* A conditional jump followed by an unconditional one, both within the function, ends a
		 * single block. */
		bool is_paired =
			(previous_flags & (BM_BYTE_KIND_MASK | BM_BYTE_EXIT)) == BM_INSN_CONDITIONAL &&
			(flags & (BM_BYTE_KIND_MASK | BM_BYTE_EXIT)) == BM_INSN_JUMP;

		if (previous_flags &&
		    (flags & BM_BYTE_LABEL ||
		     ((previous_flags & BM_BYTE_KIND_MASK) >= BM_INSN_CONDITIONAL && !is_paired))) {
			if (!bm_vec_push(blocks, block))
				return false;
			block.start = address;
			block.chain_id += (previous_flags & BM_BYTE_KIND_MASK) > BM_INSN_CONDITIONAL &&
					  !(previous_flags & BM_BYTE_EDGE_TO_NEXT && flags & BM_BYTE_LABEL);
		}
		block.last = address;
		previous_flags = flags;
	}
	/* A sentinel block starts at the end of the function. */
	return bm_vec_push(blocks, block) &&
	       bm_vec_push(blocks, (struct bm_bolt_block){ .start = function->end });
}

static uint8_t get_byte_flags(const struct bm_bolt_blocks *blocks, uint64_t address)
{
	return blocks->byte_flags[address - blocks->function->start];
}

static struct bm_bolt_block *find_block(const struct bm_bolt_blocks *blocks, uint64_t address)
{
	return &blocks->items[bm_vec_rank(blocks, start, address + 1) - 1];
}

uint64_t bm_bolt_extend_range(const struct bm_function *function, const uint8_t *byte_flags, uint64_t start,
			      enum bm_range_origin origin)
{
	uint64_t offset = start - function->start;

	if (origin == BM_RANGE_FROM_INTERNAL ||
	    (origin == BM_RANGE_FROM_EXTERNAL && byte_flags[offset] & BM_BYTE_ENTRY))
		return start;
	for (uint64_t size = 1; size <= MIN(offset, BM_X86_INSN_MAX); size++)
		if (byte_flags[offset - size] & BM_BYTE_INSN)
			return (byte_flags[offset - size] & BM_BYTE_KIND_MASK) == BM_INSN_CALL ? start - size
											       : start;
	return start;
}

bool bm_bolt_blocks_add_range(struct bm_bolt_blocks *blocks, uint64_t start, uint64_t end,
			      enum bm_range_origin origin, uint64_t count)
{
	if (end < start || end >= blocks->function->end ||
	    !(get_byte_flags(blocks, start) & get_byte_flags(blocks, end) & BM_BYTE_INSN))
		return false;

	struct bm_bolt_block *first = find_block(blocks, start), *last = find_block(blocks, end);

	if (first->chain_id != last->chain_id)
		return false;
	if (start == first->start)
		first = find_block(blocks,
				   bm_bolt_extend_range(blocks->function, blocks->byte_flags, start, origin));
	first[1].count_delta += count;
	last[1].count_delta -= count;
	return true;
}

uint64_t bm_bolt_blocks_get_size(const struct bm_bolt_blocks *blocks, uint64_t address)
{
	const struct bm_bolt_block *block = find_block(blocks, address);

	return block[1].start - block->start;
}

/* BOLT decodes a lock prefix as a separate instruction. */
static uint64_t get_last_instruction(const struct bm_bolt_blocks *blocks, const struct bm_bolt_block *block)
{
	const uint8_t lock_prefix = 0xf0;

	return block->last +
	       (blocks->x86_code && blocks->x86_code[block->last - blocks->function->start] == lock_prefix);
}

void bm_bolt_blocks_append_edges(const struct bm_bolt_blocks *blocks, struct bm_rows *edges)
{
	__int128 count = 0;

	bm_vec_each(block, blocks) {
		count += block->count_delta;
		if (count)
			bm_append_row(edges,
				      .trace = { get_last_instruction(blocks, block - 1), block->start, 0 },
				      .count = (uint64_t)MIN(count, UINT64_MAX));
	}
}
