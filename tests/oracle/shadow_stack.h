/* shadow_stack.h: the true call stack of a single-stepped thread, from the calls and returns that it has run.
 * It uses neither frame pointers nor unwind tables. A zeroed object is empty. Aborts if allocation fails. */
#pragma once
#include "common/hash_map.h"
#include "common/vec.h"

struct shadow_frame {
	uint64_t return_address, slot_address; /* the slot holds the return address */
	size_t caller_number;
	bool is_signal_frame, has_tail_call;
};

/* A frame's number is its index plus one; 0 means none. Frames are never removed, so a number also identifies
 * an earlier stack. */
struct shadow_stack {
	BM_VEC(struct shadow_frame) frames;
	struct bm_hash_map numbers_by_slot;
	size_t top_number;
};

/* Returns the frame with the given number, or NULL for 0. */
struct shadow_frame *shadow_stack_get_frame(const struct shadow_stack *stack, size_t number);
/* Pushes the frame of a call or of a signal handler. */
void shadow_stack_push_frame(struct shadow_stack *stack, uint64_t return_address, uint64_t slot_address,
			     bool is_signal_frame);
/* Applies a return to target through slot_address, which may be on another stack. Returns whether it leaves a
 * signal handler. */
bool shadow_stack_apply_return(struct shadow_stack *stack, uint64_t target, uint64_t slot_address);
/* Continues in the frame whose return address is just below stack_pointer, on another stack. */
void shadow_stack_switch_stacks(struct shadow_stack *stack, uint64_t stack_pointer);
/* Pops the frames below stack_pointer, which a jump has abandoned. */
void shadow_stack_apply_jump(struct shadow_stack *stack, uint64_t stack_pointer);
/* Stores up to capacity return addresses in addresses, from the frame with the given number to the outermost
 * frame or the first signal frame. Returns their count. */
size_t shadow_stack_list_callers(const struct shadow_stack *stack, size_t number, uint64_t *addresses,
				 size_t capacity);
/* Frees the frames of stack. */
void shadow_stack_free(struct shadow_stack *stack);
