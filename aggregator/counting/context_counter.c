/* The branches of a sample are undone, newest first: a call pops a frame, and a return pushes its target. */
#include "aggregator/counting/context_counter.h"

#include "aggregator/counting/row_buffer.h"
#include "common/huge_pages.h"
#include "common/profile/context_tree.h"

constexpr size_t CHAIN_FRAMES_MAX = BM_CONTEXT_DEPTH_MAX / 2;
constexpr uint64_t CALL_SIZE_MAX = 15;
constexpr size_t STEP_CACHE_SIZE = 1 << 11;
constexpr size_t MAPPING_CACHE_SIZE = 8;
/* Branches without a type share few contexts, so only so many records of a stream are all counted. */
constexpr uint64_t UNTYPED_RECORD_COUNT = 1 << 14;
constexpr size_t UNTYPED_BINARIES_MAX = 8; /* in one sample */

struct stack_frame {
	uint64_t return_location;
	uint64_t context; /* the ID of the stack up to this frame, in the binary of return_location */
};

/* The innermost frame is the last. */
struct call_stack {
	struct stack_frame frames[BM_CONTEXT_DEPTH_MAX];
	size_t depth;
	bool in_kernel;
};

struct bm_context_counter {
	struct bm_row_buffer rows;
	uint64_t added_steps[STEP_CACHE_SIZE]; /* hashes of recent rows of BM_CONTEXTS, by ID */
	const struct bm_space_snapshot *snapshot;
	uint64_t snapshot_id;
	/* Mappings of that snapshot, most recently used first. location is that of the address low. */
	struct bm_resolved_address mappings[MAPPING_CACHE_SIZE];
	size_t mapping_count;
};

struct bm_context_counter *bm_context_counter_open(struct bm_table_writer *const *writers)
{
	struct bm_context_counter *counter = bm_pages_alloc(sizeof(*counter));

	if (counter)
		counter->rows.writers = writers;
	return counter;
}

void bm_context_counter_close(struct bm_context_counter *counter)
{
	if (!counter)
		return;
	bm_row_buffer_flush(&counter->rows);
	bm_pages_free(counter, sizeof(*counter));
}

static inline void add_row_if(struct bm_context_counter *counter, bool is_used, enum bm_table table,
			      uint64_t context, uint64_t first, uint64_t second, uint32_t count)
{
	bm_row_buffer_add(&counter->rows,
			  (struct bm_buffered_row){ { context, first, second }, count, table }, is_used);
}

/* Makes the mapping of address the first one. */
static void load_mapping(struct bm_context_counter *counter, uint64_t address)
{
	struct bm_resolved_address *mappings = counter->mappings, mapping;
	size_t index = 0;

	while (index < counter->mapping_count &&
	       (address < mappings[index].low || address > mappings[index].high))
		index++;
	if (index < counter->mapping_count) {
		mapping = mappings[index];
	} else {
		mapping = bm_resolve_address(counter->snapshot, address);
		if (bm_location_get_binary(mapping.location))
			mapping.location -= address - mapping.low;
		counter->mapping_count = MIN(counter->mapping_count + 1, MAPPING_CACHE_SIZE);
		index = counter->mapping_count - 1;
	}
	memmove(mappings + 1, mappings, index * sizeof(*mappings));
	*mappings = mapping;
}

/* Returns the location of address, and sets *in_kernel. */
static inline uint64_t resolve_location(struct bm_context_counter *counter, uint64_t address, bool *in_kernel)
{
	const struct bm_resolved_address *mapping = counter->mappings;

	if (__builtin_expect(address - mapping->low > mapping->high - mapping->low, 0))
		load_mapping(counter, address);
	*in_kernel = mapping->in_kernel;
	return mapping->location + (bm_location_get_binary(mapping->location) ? address - mapping->low : 0);
}

static inline bool is_same_binary(uint64_t left, uint64_t right)
{
	return bm_location_get_binary(left) == bm_location_get_binary(right);
}

/* Returns location if it is in the binary of context, or else BM_LOCATION_NONE. */
static inline uint64_t get_own_location(uint64_t context, uint64_t location)
{
	return is_same_binary(context, location) ? location : BM_LOCATION_NONE;
}

static inline uint64_t add_step(struct bm_context_counter *counter, uint64_t parent, uint64_t source,
				uint64_t target)
{
	uint64_t id = bm_context_get_id(parent, source, target);
	uint64_t hash = id + parent * UINT64_C(0x9e3779b97f4a7c15),
		 *added = &counter->added_steps[id % STEP_CACHE_SIZE];

	add_row_if(counter, *added != hash, BM_CONTEXTS, parent, source, target, 0);
	*added = hash;
	return id;
}

/* Returns the ID of stack in the binary of location. */
static inline uint64_t get_context(struct bm_context_counter *counter, const struct call_stack *stack,
				   uint64_t location)
{
	for (size_t depth = stack->depth; depth; depth--) {
		const struct stack_frame *frame = &stack->frames[depth - 1];

		if (!is_same_binary(frame->return_location, location))
			continue;
		return depth == stack->depth
			       ? frame->context
			       : add_step(counter, frame->context, BM_LOCATION_NONE, BM_LOCATION_NONE);
	}
	return bm_context_get_root_id(location);
}

static inline void push_frame(struct bm_context_counter *counter, struct call_stack *stack, uint64_t location)
{
	uint64_t context =
		bm_location_get_binary(location)
			? add_step(counter, get_context(counter, stack, location), BM_LOCATION_NONE, location)
			: 0;

	stack->frames[stack->depth++] = (struct stack_frame){ location, context };
}

static uint64_t get_chain_entry(const struct bm_perf_sample *sample, size_t index)
{
	return bm_load64(sample->call_chain + index * sizeof(uint64_t));
}

/* Initializes stack from the chain entries [start, end) of sample: a leaf and its return addresses. */
static void load_stack(struct bm_context_counter *counter, const struct bm_perf_sample *sample, size_t start,
		       size_t end, struct call_stack *stack)
{
	uint64_t locations[CHAIN_FRAMES_MAX];
	size_t count = 0;

	resolve_location(counter, get_chain_entry(sample, start), &stack->in_kernel);
	for (size_t i = start + 1; i < end && count < CHAIN_FRAMES_MAX; i++) {
		bool in_kernel;
		uint64_t location = resolve_location(counter, get_chain_entry(sample, i), &in_kernel);

		/* The frame pointer was not one. */
		if (location == BM_UNMAPPED || in_kernel != stack->in_kernel)
			break;
		locations[count++] = location;
	}
	for (stack->depth = 0; count;)
		push_frame(counter, stack, locations[--count]);
}

/* Counts the IP of sample in its own binary, and as external in every other binary on stack. */
static void count_ip(struct bm_context_counter *counter, const struct bm_perf_sample *sample,
		     const struct call_stack *stack)
{
	bool in_kernel;
	uint64_t ip = resolve_location(counter, sample->ip, &in_kernel);

	if (!sample->ip)
		return;
	if (bm_location_get_binary(ip) && in_kernel == stack->in_kernel)
		add_row_if(counter, true, BM_CONTEXT_IPS, get_context(counter, stack, ip), ip, 0, 1);

	const struct stack_frame *end = stack->frames + stack->depth;

	for (const struct stack_frame *frame = stack->frames; frame < end; frame++) {
		const struct stack_frame *inner = frame + 1;

		if (!frame->context || is_same_binary(frame->context, ip))
			continue;
		while (inner < end && !is_same_binary(inner->context, frame->context))
			inner++;
		if (inner == end)
			add_row_if(counter, true, BM_CONTEXT_IPS, frame->context, BM_LOCATION_NONE, 0, 1);
	}
}

/* Iterates over the branches of a sample that belong to one stack, newest first. */
struct branch_cursor {
	const uint8_t *next, *end;
	bool in_kernel;
	uint64_t source, target; /* the locations of the current branch */
	unsigned type;
};

static inline bool read_branch(struct bm_context_counter *counter, struct branch_cursor *cursor)
{
	for (struct perf_branch_entry entry; cursor->next < cursor->end;) {
		bool source_in_kernel, target_in_kernel;

		memcpy(&entry, cursor->next, sizeof(entry));
		cursor->next += sizeof(entry);
		if (entry.spec == PERF_BR_SPEC_WRONG_PATH)
			continue;
		cursor->target = resolve_location(counter, entry.to, &target_in_kernel);
		cursor->source = resolve_location(counter, entry.from, &source_in_kernel);
		cursor->type = entry.type;
		if (source_in_kernel == cursor->in_kernel && target_in_kernel == cursor->in_kernel)
			return true;
		/* User code resumes with its stack, but each entry to the kernel has a new one. */
		if (cursor->in_kernel)
			break;
	}
	return false;
}

static inline bool is_type_in(unsigned type, unsigned types)
{
	return types >> type & 1;
}

/* Undoes the branches of cursor on stack. Returns false if the stack became too deep before the last. */
static bool count_typed_branches(struct bm_context_counter *counter, struct branch_cursor cursor,
				 struct call_stack *stack)
{
	constexpr unsigned CALLS = 1 << PERF_BR_CALL | 1 << PERF_BR_IND_CALL | 1 << PERF_BR_COND_CALL;
	constexpr unsigned RETURNS = 1 << PERF_BR_RET | 1 << PERF_BR_COND_RET;
	constexpr unsigned JUMPS = 1 << PERF_BR_UNCOND | 1 << PERF_BR_IND;
	uint64_t context = 0, range_end = BM_LOCATION_NONE;

	for (; read_branch(counter, &cursor); range_end = cursor.source) {
		add_row_if(counter, (context != 0) & is_same_binary(cursor.target, context),
			   BM_CONTEXT_RANGES, context, cursor.target, range_end, 1);
		if (is_type_in(cursor.type, RETURNS)) {
			if (stack->depth == BM_CONTEXT_DEPTH_MAX)
				return false;
			push_frame(counter, stack, cursor.target);
			context = 0;
		} else if (is_type_in(cursor.type, CALLS)) {
			uint64_t top = stack->depth ? stack->frames[stack->depth - 1].return_location : 0;

			/* A chain from the kernel lacks the caller of a function without a frame. */
			stack->depth -= stack->depth && top - cursor.source <= CALL_SIZE_MAX;
			context = 0;
		}
		if (!is_same_binary(cursor.source, context))
			context = bm_location_get_binary(cursor.source)
					  ? get_context(counter, stack, cursor.source)
					  : 0;
		add_row_if(counter, (context != 0) & is_type_in(cursor.type, CALLS | JUMPS),
			   BM_CONTEXT_BRANCHES, context, cursor.source,
			   get_own_location(context, cursor.target), 1);
	}
	return true;
}

/* Counts the branches of cursor in the binary of location with weight, and makes each of them a step. */
static void count_untyped_branches(struct bm_context_counter *counter, struct branch_cursor cursor,
				   const struct call_stack *stack, uint64_t location, uint32_t weight)
{
	uint64_t context = get_context(counter, stack, location), range_end = BM_LOCATION_NONE;

	for (size_t depth = stack->depth; depth < BM_CONTEXT_DEPTH_MAX && read_branch(counter, &cursor);) {
		uint64_t source = get_own_location(context, cursor.source),
			 target = get_own_location(context, cursor.target);

		add_row_if(counter, target && range_end, BM_CONTEXT_RANGES, context, target, range_end,
			   weight);
		if (source || target) {
			context = add_step(counter, context, source ?: BM_LOCATION_EXTERNAL, target);
			depth++;
		}
		add_row_if(counter, source, BM_CONTEXT_BRANCHES, context, source, target, weight);
		range_end = source;
	}
}

/* Each time that record_number doubles, half as many samples are counted, with twice the weight. */
static void count_untyped_sample(struct bm_context_counter *counter, struct branch_cursor cursor,
				 const struct call_stack *stack, uint64_t record_number)
{
	uint32_t weight = 1, binaries[UNTYPED_BINARIES_MAX];
	size_t binary_count = 0;

	while (record_number / weight >= UNTYPED_RECORD_COUNT && weight < UINT32_MAX / 2)
		weight *= 2;
	if (bm_hash_u64(record_number) >> 32 & (weight - 1))
		return;
	for (struct branch_cursor search = cursor;
	     binary_count < UNTYPED_BINARIES_MAX && read_branch(counter, &search);) {
		uint32_t binary = bm_location_get_binary(search.source);
		size_t index = 0;

		while (index < binary_count && binaries[index] != binary)
			index++;
		if (!binary || index < binary_count)
			continue;
		binaries[binary_count++] = binary;
		count_untyped_branches(counter, cursor, stack, search.source, weight);
	}
}

/* A single entry, such as an interrupt, can lack a type although the others have one. */
static bool has_branch_types(const struct bm_perf_sample *sample)
{
	for (size_t i = 0; i < sample->branch_count; i++) {
		struct perf_branch_entry entry;

		memcpy(&entry, sample->branches + i * sizeof(entry), sizeof(entry));
		if (entry.type)
			return true;
	}
	return !sample->branch_count;
}

static void count_stack(struct bm_context_counter *counter, const struct bm_perf_sample *sample,
			struct call_stack *stack, bool is_walk, uint64_t record_number)
{
	size_t branch_count = sample->has_ranges ? sample->branch_count : 0;
	const struct branch_cursor cursor = {
		.next = sample->branches,
		.end = branch_count ? sample->branches + branch_count * sizeof(struct perf_branch_entry)
				    : sample->branches,
		.in_kernel = stack->in_kernel
	};

	if (!is_walk)
		count_ip(counter, sample, stack);
	if (!has_branch_types(sample))
		count_untyped_sample(counter, cursor, stack, record_number);
	else if (count_typed_branches(counter, cursor, stack) && is_walk)
		count_ip(counter, sample, stack);
}

void bm_context_counter_add(struct bm_context_counter *counter, const struct bm_perf_sample *sample,
			    const struct bm_space_snapshot *snapshot, bool is_walk, uint64_t record_number)
{
	struct call_stack stack;

	counter->snapshot = snapshot;
	if (counter->snapshot_id != snapshot->id) {
		counter->snapshot_id = snapshot->id;
		counter->mapping_count = 0;
		load_mapping(counter, sample->ip);
	}
	/* A marker precedes the kernel's part of a chain, and another the user's. */
	for (size_t start = 0, end; start < sample->call_chain_count; start = end + 1) {
		for (end = start;
		     end < sample->call_chain_count && get_chain_entry(sample, end) < PERF_CONTEXT_MAX;)
			end++;
		if (start == end)
			continue;
		load_stack(counter, sample, start, end, &stack);
		count_stack(counter, sample, &stack, is_walk, record_number);
	}
}
