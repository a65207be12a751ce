#include "exporter/bolt/edges.h"

void bm_bolt_label_input_blocks(struct bm_disasm *disasm, const struct bm_bat *bat)
{
	bm_vec_each(table, &bat->tables) {
		const struct bm_function *function = bm_disasm_find_function(disasm, nullptr, table->address);

		if (!bm_disasm_get_flags(disasm, function, table->address))
			continue;
		for (size_t i = 0; i < table->entry_count; i++) {
			const struct bm_bat_entry *entry = &bat->entries.items[table->first_entry + i];

			if (!entry->is_branch && bm_function_contains(function, entry->address))
				*bm_disasm_get_flags(disasm, function, entry->address) |= BM_BYTE_LABEL;
		}
	}
}

/* Such a function is named by its address. Without relocations, BOLT rewrites the hot fragment in place. */
bool bm_bolt_has_lost_name(const struct bm_bat *bat, const struct bm_function *function)
{
	return !function->name && bm_bat_find_table(bat, function->start) && bat->has_moved_functions;
}

struct bm_bolt_location bm_bolt_translate_address(const struct bm_disasm *disasm, const struct bm_bat *bat,
						  const struct bm_function *function, uint64_t address,
						  enum bm_bat_role role)
{
	struct bm_bat_location location;

	if (!function)
		return (struct bm_bolt_location){};
	if (!bat->tables.count)
		return (struct bm_bolt_location){ function, address - function->start };
	if (bm_bat_translate(bat, function->start, address, role, &location))
		function = bm_disasm_find_function(disasm, function, location.hot_address);
	/* NAME.org.0 is a jump that BOLT leaves at the old address of a function. */
	else if (function->name && bm_ends_with(function->name, ".org.0"))
		function = nullptr;
	if (!function || function->start != location.hot_address || bm_bolt_has_lost_name(bat, function))
		return (struct bm_bolt_location){};
	return (struct bm_bolt_location){ function, location.input_offset };
}

/* Returns whether function has a table in which no entry is at address. */
static bool is_between_entries(const struct bm_bat *bat, const struct bm_function *function, uint64_t address)
{
	const struct bm_bat_table *table = function ? bm_bat_find_table(bat, function->start) : nullptr;
	const struct bm_bat_entry *entry = table ? bm_bat_find_entry(bat, table, address) : nullptr;

	return entry && entry->address != address;
}

/* BOLT merges a branch to a tail call into a conditional tail call, whose entry is in the tail call's input
 * block. A jump that BOLT adds after it, at address in function, still leaves the block of the branch.
 * Returns that block's input offset for such a jump, and otherwise offset. function must have an entry before
 * address. */
static uint64_t correct_added_source(const struct bm_disasm *disasm, const struct bm_bat *bat,
				     const struct bm_function *function, uint64_t address, uint64_t offset)
{
	const struct bm_bat_table *table = bm_bat_find_table(bat, function->start);
	const struct bm_bat_entry *entry = bm_bat_find_entry(bat, table, address);
	struct bm_insn insn = bm_disasm_get_insn(disasm, function, entry->address);
	const struct bm_function *callee = bm_disasm_find_function(disasm, function, insn.operand);
	const struct bm_bat_table *callee_table = callee ? bm_bat_find_table(bat, callee->start) : nullptr;

	if (insn.kind != BM_INSN_CONDITIONAL ||
	    (callee_table && callee_table->hot_address == table->hot_address))
		return offset;
	while (entry->is_branch && entry > &bat->entries.items[table->first_entry])
		entry--;
	return entry->input_offset;
}

bool bm_bolt_add_branch(const struct bm_disasm *disasm, const struct bm_bat *bat,
			const struct bm_function *function, const struct bm_row *row, bm_bolt_edges *edges)
{
	uint64_t source = row->branch.source, target = row->branch.target;
	const struct bm_function *target_function = bm_disasm_find_function(disasm, function, target);
	struct bm_bolt_edge edge = {
		.source = bm_bolt_translate_address(disasm, bat, function, source, BM_BAT_SOURCE),
		.target = bm_bolt_translate_address(disasm, bat, target_function, target, BM_BAT_TARGET),
		.count = row->count,
		.mispredictions = row->mispredictions,
		.has_approximate_source = is_between_entries(bat, function, source),
	};

	if (edge.source.function != edge.target.function)
		return bm_vec_push(edges, edge);
	/* A target without an entry is in a block that BOLT created. */
	if (!edge.source.function || is_between_entries(bat, target_function, target))
		return true;
	if (edge.has_approximate_source)
		edge.source.offset = correct_added_source(disasm, bat, function, source, edge.source.offset);

	const uint8_t *flags = bm_disasm_get_flags(disasm, function, source);

	/* A call is also the source of the fall-through to its return address. */
	if (!edge.target.offset || (flags && (*flags & BM_BYTE_KIND_MASK) == BM_INSN_CALL)) {
		struct bm_insn insn = bm_disasm_get_insn(disasm, function, source);

		edge.is_recursive_call = insn.is_direct ? insn.kind == BM_INSN_CALL && insn.operand == target
							: !edge.target.offset;
	}
	return bm_vec_push(edges, edge);
}

/* Empty blocks share the address of the block after them, and the fall-through passes through each. */
bool bm_bolt_add_fall_through(const struct bm_disasm *disasm, const struct bm_bat *bat,
			      const struct bm_function *function, const struct bm_row *row,
			      bm_bolt_edges *edges)
{
	const struct bm_bat_table *table = bm_bat_find_table(bat, function->start);
	const struct bm_bat_entry *target = bm_bat_find_entry(bat, table, row->branch.target);
	const struct bm_function *hot =
		bm_bolt_translate_address(disasm, bat, function, function->start, BM_BAT_TARGET).function;

	if (!hot || !target || target->is_branch)
		return true;
	for (const struct bm_bat_entry *source = target;
	     target->address == row->branch.target && source > &bat->entries.items[table->first_entry];) {
		if ((--source)->is_branch)
			continue;
		if (!bm_vec_push(edges, (struct bm_bolt_edge){ { hot, source->input_offset },
							       { hot, target->input_offset },
							       .count = row->count }))
			return false;
		target = source;
	}
	return true;
}
