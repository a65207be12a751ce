#include "tests/oracle/shadow_stack.h"

struct shadow_frame *shadow_stack_get_frame(const struct shadow_stack *stack, size_t number)
{
	return number ? &stack->frames.items[number - 1] : nullptr;
}

void shadow_stack_push_frame(struct shadow_stack *stack, uint64_t return_address, uint64_t slot_address,
			     bool is_signal_frame)
{
	const struct shadow_frame frame = { return_address, slot_address, stack->top_number,
					    .is_signal_frame = is_signal_frame };

	if (!bm_vec_push(&stack->frames, frame) ||
	    !bm_hash_map_put(&stack->numbers_by_slot, slot_address, stack->frames.count))
		abort();
	stack->top_number = stack->frames.count;
}

bool shadow_stack_apply_return(struct shadow_stack *stack, uint64_t target, uint64_t slot_address)
{
	const struct shadow_frame *frame =
		shadow_stack_get_frame(stack, bm_hash_map_get(&stack->numbers_by_slot, slot_address));

	/* A return without a call starts a coroutine. */
	stack->top_number = frame && frame->return_address == target ? frame->caller_number : 0;
	return stack->top_number && frame->is_signal_frame;
}

void shadow_stack_switch_stacks(struct shadow_stack *stack, uint64_t stack_pointer)
{
	stack->top_number = bm_hash_map_get(&stack->numbers_by_slot, stack_pointer - 8);
}

void shadow_stack_apply_jump(struct shadow_stack *stack, uint64_t stack_pointer)
{
	for (const struct shadow_frame *frame; (frame = shadow_stack_get_frame(stack, stack->top_number)) &&
					       frame->slot_address < stack_pointer;)
		stack->top_number = frame->caller_number;
}

size_t shadow_stack_list_callers(const struct shadow_stack *stack, size_t number, uint64_t *addresses,
				 size_t capacity)
{
	size_t count = 0;

	for (const struct shadow_frame *frame;
	     count < capacity && (frame = shadow_stack_get_frame(stack, number));) {
		addresses[count++] = frame->return_address;
		number = frame->is_signal_frame ? 0 : frame->caller_number;
	}
	return count;
}

void shadow_stack_free(struct shadow_stack *stack)
{
	bm_vec_free(&stack->frames);
	bm_hash_map_free(&stack->numbers_by_slot);
}
