#include "collector/stack/call_chain.h"

#include "collector/stack/code_maps.h"
#include "common/util.h"

/* Enough for a full chain after a walk that only returns. */
constexpr size_t UNWOUND_FRAMES_MAX = PERF_MAX_STACK_DEPTH + BM_WALK_DEPTH;
/* The longest straight-line code that is accepted between a hardware sample's newest branch and its IP. */
constexpr uint64_t SKID_MAX = 4096;

struct caller_stack {
	const struct bm_process_code *map;
	/* The callers are frames[first] to frames[end - 1], innermost first. A walk's calls are added before
	 * the unwound frames. */
	size_t first, end;
	struct caller_frame {
		uint64_t return_address;
		uint32_t stack_pointer; /* the low bits, after the return */
		bool has_stack_pointer;
	} frames[BM_WALK_DEPTH + UNWOUND_FRAMES_MAX];
};

struct snapshot_reader {
	const struct bm_stack_snapshot *snapshot;
	size_t record_index; /* Frames are read from the innermost on, so searches resume here. */
};

/* Returns the word at address, or 0 if the snapshot lacks it. */
static uint64_t read_word(struct snapshot_reader *reader, uint64_t address)
{
	const struct bm_stack_snapshot *snapshot = reader->snapshot;
	uint64_t offset = address - snapshot->top_address;

	if (offset % 8 == 0 && offset / BM_STACK_CHUNK_SIZE < snapshot->chunk_count)
		return bm_load64((const uint8_t *)(snapshot->data + snapshot->record_count) + offset);
	for (size_t i = reader->record_index; i < snapshot->record_count; i++) {
		offset = address - bm_get_record_address(snapshot, i);
		if (offset == 0 || offset == 8) {
			reader->record_index = i;
			return offset ? snapshot->data[i].return_address : snapshot->data[i].frame_pointer;
		}
	}
	offset = address - snapshot->base_address;
	return snapshot->base_address && offset <= sizeof(snapshot->base) - 8
		       ? bm_load64(snapshot->base + offset)
		       : 0;
}

/* Initializes stack with the callers at sample. A register whose value is unknown is 0. */
static void unwind_stack(struct caller_stack *stack, const struct bm_code_maps *maps,
			 const struct bm_sample_record *sample, const struct bm_stack_snapshot *snapshot)
{
	struct snapshot_reader reader = { .snapshot = snapshot };
	uint64_t stack_pointer = snapshot->stack_pointer, frame_pointer = snapshot->frame_pointer;
	bool lacks_mappings = (sample->header.misc & PERF_RECORD_MISC_CPUMODE_MASK) == BM_MISC_MAPPINGS_LOST;

	stack->map = lacks_mappings ? nullptr : bm_code_maps_get_process(maps, sample->pid);
	stack->first = stack->end = BM_WALK_DEPTH;
	for (struct bm_unwind_rule rule = bm_process_code_get_leaf_rule(stack->map, sample->ip);
	     rule.base != BM_BASE_UNKNOWN && stack->end < BM_COUNT(stack->frames);) {
		uint64_t base = rule.base == BM_BASE_STACK_POINTER ? stack_pointer : frame_pointer;
		uint64_t frame_address = base + (uint64_t)rule.cfa_offset;
		uint64_t return_address = base ? read_word(&reader, frame_address - 8) : 0;

		if (rule.frame_pointer_offset)
			frame_pointer =
				read_word(&reader, frame_address + (uint64_t)rule.frame_pointer_offset);
		stack_pointer = rule.base == BM_BASE_REALIGNED ? 0 : frame_address;
		rule = bm_process_code_get_caller_rule(stack->map, return_address);
		if (!rule.is_return_address)
			return;
		stack->frames[stack->end++] =
			(struct caller_frame){ return_address, (uint32_t)stack_pointer, stack_pointer != 0 };
	}
}

/* Returns whether the indirect jump or return at address may switch to another stack or frame. Code that does
 * so has no ordinary unwind rule there. */
static bool may_switch_stacks(const struct caller_stack *stack, uint64_t address)
{
	return bm_process_code_get_leaf_rule(stack->map, address).base == BM_BASE_UNKNOWN;
}

/* Applies a call, a return or an indirect jump, after which RSP has the low bits stack_pointer, to stack.
 * Returns false if it changes the stack other than by one call or return. */
static bool apply_branch(struct caller_stack *stack, const struct bm_walk_branch *branch, uint8_t kind,
			 uint32_t stack_pointer)
{
	const struct caller_frame *caller =
		stack->first < stack->end ? &stack->frames[stack->first] : nullptr;
	bool has_stack_pointer = caller && caller->has_stack_pointer;

	switch (bm_get_branch_op(kind)) {
	case BM_OP_CALL:
	case BM_OP_CALL_TO:
		stack->frames[--stack->first] =
			(struct caller_frame){ branch->from + bm_get_branch_length(kind), stack_pointer + 8,
					       true };
		return true;
	case BM_OP_RETURN:
		if (!caller)
			return !may_switch_stacks(stack, branch->from) &&
			       bm_process_code_get_caller_rule(stack->map, branch->to).is_return_address;
		stack->first++;
		return branch->to == caller->return_address &&
		       (!has_stack_pointer || stack_pointer == caller->stack_pointer);
	default:
		return !may_switch_stacks(stack, branch->from) &&
		       (!has_stack_pointer || (int32_t)(stack_pointer - caller->stack_pointer) < 0);
	}
}

static void fill_chain(const struct caller_stack *stack, uint64_t leaf_address, struct bm_sample_chain *chain)
{
	chain->addresses[0] = leaf_address;
	chain->count = 1;
	for (size_t i = stack->first; i < stack->end && chain->count < BM_COUNT(chain->addresses); i++)
		chain->addresses[chain->count++] = stack->frames[i].return_address;
}

void bm_call_chain_compute_for_walk(const struct bm_code_maps *maps, const struct bm_sample_record *sample,
				    const struct bm_walk_path *path, const struct bm_walk_stack *stack,
				    struct bm_sample_chain *chain)
{
	static const uint8_t branch_types[] = {
		[BM_OP_JUMP_IF] = PERF_BR_COND,	    [BM_OP_JUMP] = PERF_BR_UNCOND,
		[BM_OP_CALL] = PERF_BR_CALL,	    [BM_OP_JUMP_TO] = PERF_BR_IND,
		[BM_OP_CALL_TO] = PERF_BR_IND_CALL, [BM_OP_RETURN] = PERF_BR_RET,
	};
	struct caller_stack callers;
	uint8_t indices[BM_WALK_DEPTH];
	size_t index_count = 0;
	bool is_consistent = true;

	unwind_stack(&callers, maps, sample, &stack->snapshot);
	/* Most branches are direct jumps. Selecting the others without a condition avoids mispredictions. */
	for (size_t i = 0; i < path->count; i++) {
		uint64_t op = bm_get_branch_op(stack->branch_kinds[i]);

		chain->branch_types[i] = branch_types[op];
		indices[index_count] = (uint8_t)i;
		index_count += op > BM_OP_JUMP;
	}
	for (const uint8_t *index = indices; is_consistent && index < indices + index_count; index++)
		is_consistent = apply_branch(&callers, &path->branches[*index], stack->branch_kinds[*index],
					     stack->stack_pointers[*index]);
	chain->count = 0;
	if (is_consistent)
		fill_chain(&callers, path->count ? path->branches[path->count - 1].to : sample->ip, chain);
}

void bm_call_chain_compute_for_sample(const struct bm_code_maps *maps, const struct bm_sample_record *sample,
				      const struct perf_branch_entry *entries, uint64_t entry_count,
				      const struct bm_stack_snapshot *snapshot, struct bm_sample_chain *chain)
{
	struct caller_stack callers;

	chain->count = 0;
	/* If the interrupt has skidded into the kernel or past a branch, the stack is not that after the
	 * newest entry. */
	if ((int64_t)sample->ip < 0 || (entry_count && sample->ip - entries[0].to > SKID_MAX))
		return;
	unwind_stack(&callers, maps, sample, snapshot);
	for (size_t i = 0; i < entry_count; i++)
		if (entries[i].type == PERF_BR_IND && may_switch_stacks(&callers, entries[i].from))
			return;
	fill_chain(&callers, sample->ip, chain);
}
