/* stack_oracle SAMPLES GAP CMD...: checks call chains against the CPU.
 *
 * It single-steps the command's first thread from exec on, and keeps a shadow stack. The command raises
 * SIGUSR1 once it has a handler for it. From then on, the oracle takes a sample about every GAP instructions,
 * and delivers that signal at random instructions. A sample has three stacks: the chain of an IP sample, the
 * chain of its walk, and the result of undoing the walk's branches. The results are printed as JSON.
 * Exit status: 0 no wrong stacks, 1 wrong stacks or an error, 2 usage error, 77 ptrace is not permitted. */
#include "collector/process/procfs.h"
#include "collector/stack/call_chain.h"
#include "collector/stack/code_maps.h"
#include "collector/walk/user_walker.h"
#include "common/error.h"
#include "common/util.h"
#include "tests/oracle/replay.h"
#include "tests/oracle/shadow_stack.h"

#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

constexpr uint64_t SIGNAL_INTERVAL = 3000; /* in instructions, on average */
constexpr uint64_t PROLOGUE_LENGTH = 3;	   /* in instructions */
constexpr size_t STARTUP_FRAMES_MAX = 3;   /* the callers of main() */
constexpr uint64_t FRAME_SIZE_MAX = 1 << 20;
constexpr size_t DEPTH_MAX = PERF_MAX_STACK_DEPTH + BM_WALK_DEPTH;
constexpr int STATUS_SKIPPED = 77;

/* A walk whose last branch the thread has not reached yet. */
struct pending_walk {
	struct bm_walk_path path;
	struct bm_sample_chain chain;
	size_t match_count;
	bool is_in_handler;
	bool starts_in_program; /* see is_in_program() */
};

struct oracle {
	struct tracee tracee;
	struct tracee_thread thread;
	struct user_regs_struct regs;
	struct shadow_stack stack;
	uint64_t step_count, last_call_step;
	enum {
		OUTSIDE_HANDLER,
		IN_HANDLER,
		IN_TRAMPOLINE,
	} signal_state;
	bool is_sampling, can_deliver_signal;

	struct bm_walker *walker;
	struct bm_code_maps code_maps;
	struct bm_proc_range program_text;
	BM_VEC(struct pending_walk) pending_walks;
	json_t *results;
};

static json_int_t get_count(const struct oracle *oracle, const char *group, const char *name)
{
	return json_integer_value(json_object_get(json_object_get(oracle->results, group), name));
}

static void add_count(struct oracle *oracle, const char *group, const char *name, bool condition)
{
	json_object_set_new(json_object_get(oracle->results, group), name,
			    json_integer(get_count(oracle, group, name) + condition));
}

/* Stores the current IP and the true return addresses in addresses. Returns their count. */
static size_t list_true_stack(const struct oracle *oracle, uint64_t addresses[DEPTH_MAX])
{
	size_t number = oracle->signal_state == IN_TRAMPOLINE ? 0 : oracle->stack.top_number;

	addresses[0] = oracle->regs.rip;
	return 1 + shadow_stack_list_callers(&oracle->stack, number, addresses + 1, DEPTH_MAX - 1);
}

/* Returns whether the whole stack is in the main executable, apart from the code that has called into it, and
 * fits in a chain. */
static bool is_in_program(const struct oracle *oracle)
{
	uint64_t addresses[DEPTH_MAX];
	size_t count = list_true_stack(oracle, addresses), index = 0;

	while (index < count && addresses[index] >= oracle->program_text.start &&
	       addresses[index] < oracle->program_text.end)
		index++;
	return index && count - index <= STARTUP_FRAMES_MAX && count <= PERF_MAX_STACK_DEPTH;
}

static json_t *format_stack(const struct oracle *oracle, const uint64_t *addresses, size_t count)
{
	json_t *names = json_array();

	for (size_t i = 0; i < count; i++)
		json_array_append_new(names, replay_format_address(oracle->thread.tid, addresses[i]));
	return names;
}

/* Compares the count addresses with the current true stack, and counts the result in group. must_be_whole
 * means that frame pointers would give every caller. */
static void check_stack(struct oracle *oracle, const char *group, const uint64_t *addresses, size_t count,
			bool must_be_whole)
{
	uint64_t expected[DEPTH_MAX];
	size_t expected_count = list_true_stack(oracle, expected);
	bool is_wrong = count > expected_count || memcmp(addresses, expected, count * sizeof(*expected)) != 0;
	bool is_equal = !is_wrong && count >= MIN(expected_count, PERF_MAX_STACK_DEPTH);
	bool is_shorter = count && !is_wrong && !is_equal;

	add_count(oracle, group, "total", true);
	add_count(oracle, group, "equal", is_equal);
	add_count(oracle, group, "shorter", is_shorter);
	add_count(oracle, group, "shorter_in_program", is_shorter && must_be_whole);
	add_count(oracle, group, "empty", !count);
	add_count(oracle, group, "wrong", is_wrong);
	if (is_wrong || (is_shorter && getenv("STACK_ORACLE_VERBOSE")))
		json_array_append_new(json_object_get(oracle->results, "differences"),
				      json_pack("{ss so so}", "kind", group, "actual",
						format_stack(oracle, addresses, count), "expected",
						format_stack(oracle, expected, expected_count)));
}

/* Undoes the branches of walk as the aggregator does, and checks the stack at its start, which is now. */
static void check_undone_walk(struct oracle *oracle, const struct pending_walk *walk)
{
	uint64_t addresses[1 + DEPTH_MAX];
	size_t first = BM_COUNT(addresses) - walk->chain.count + 1;

	if (!walk->chain.count)
		return;
	memcpy(addresses + first - 1, walk->chain.addresses, walk->chain.count * sizeof(*addresses));
	for (size_t i = walk->path.count; i--;) {
		uint8_t type = walk->chain.branch_types[i];

		if (type == PERF_BR_RET)
			addresses[--first] = walk->path.branches[i].to;
		else if (type == PERF_BR_CALL || type == PERF_BR_IND_CALL)
			first += first < BM_COUNT(addresses);
	}
	addresses[--first] = oracle->regs.rip;
	check_stack(oracle, "undone_walks", addresses + first, BM_COUNT(addresses) - first, false);
}

static void count_coverage(struct oracle *oracle, const struct pending_walk *walk,
			   ZydisInstructionCategory category)
{
	const struct shadow_frame *frame = shadow_stack_get_frame(&oracle->stack, oracle->stack.top_number);

	add_count(oracle, "samples", "in_program", walk->starts_in_program);
	add_count(oracle, "samples", "in_prologue",
		  oracle->step_count - oracle->last_call_step < PROLOGUE_LENGTH);
	add_count(oracle, "samples", "at_return", category == ZYDIS_CATEGORY_RET);
	add_count(oracle, "samples", "after_tail_call", frame && frame->has_tail_call);
	add_count(oracle, "samples", "in_signal_handler", oracle->signal_state != OUTSIDE_HANDLER);
	add_count(oracle, "samples", "without_branches", !walk->path.count);
}

static int take_sample(struct oracle *oracle, ZydisInstructionCategory category, struct bm_error *err)
{
	uint32_t pid = (uint32_t)oracle->thread.tid;
	const struct bm_sample_record sample = { .ip = oracle->regs.rip, .pid = pid };
	struct pending_walk walk = { .is_in_handler = oracle->signal_state != OUTSIDE_HANDLER,
				     .starts_in_program = is_in_program(oracle) };
	int rc = bm_walker_walk_thread(oracle->walker, pid, pid, &oracle->regs, &walk.path, err);

	if (rc)
		return rc;

	const struct bm_walk_stack *stack = bm_walker_copy_stack(oracle->walker);

	bm_call_chain_compute_for_sample(&oracle->code_maps, &sample, nullptr, 0, &stack->snapshot,
					 &walk.chain);
	check_stack(oracle, "ip_samples", walk.chain.addresses, walk.chain.count, walk.starts_in_program);
	bm_call_chain_compute_for_walk(&oracle->code_maps, &sample, &walk.path, stack, &walk.chain);
	check_undone_walk(oracle, &walk);
	count_coverage(oracle, &walk, category);
	if (!walk.path.count)
		check_stack(oracle, "walks", walk.chain.addresses, walk.chain.count, walk.starts_in_program);
	return !walk.path.count || bm_vec_push(&oracle->pending_walks, walk) ? 0 : bm_fail_memory(err);
}

/* Advances the pending walks past branch, and checks those that it completes. A signal handler suspends the
 * walks that it interrupts. */
static void advance_walks(struct oracle *oracle, struct bm_walk_branch branch, bool is_in_handler)
{
	for (size_t i = oracle->pending_walks.count; i--;) {
		struct pending_walk *walk = &oracle->pending_walks.items[i];

		if (walk->is_in_handler != is_in_handler)
			continue;

		bool is_predicted =
			!memcmp(&branch, &walk->path.branches[walk->match_count++], sizeof(branch));

		if (is_predicted && walk->match_count < walk->path.count)
			continue;
		add_count(oracle, "samples", "mispredicted", !is_predicted);
		if (is_predicted)
			check_stack(oracle, "walks", walk->chain.addresses, walk->chain.count,
				    walk->starts_in_program);
		*walk = oracle->pending_walks.items[--oracle->pending_walks.count];
	}
}

static int start_sampling(struct oracle *oracle, struct bm_error *err)
{
	uint32_t pid = (uint32_t)oracle->thread.tid;
	struct bm_proc_maps maps = {};
	union bm_record_buffer buffer;
	int rc = bm_proc_read_thread_maps(pid, &maps, err);

	bm_vec_each(mapping, &maps.mappings) {
		bm_record_make_mmap2(&buffer, &mapping->fixed, mapping->name,
				     (struct bm_sample_id){ pid, pid, 0 });
		rc = rc ?: bm_code_maps_handle_record(&oracle->code_maps, &buffer.header, err);
	}
	bm_proc_free_maps(&maps);
	oracle->program_text = bm_proc_get_program_text(pid);
	oracle->is_sampling = true;
	return rc;
}

/* Updates the shadow stack and the walks for instruction, which has just run from the registers previous. */
static void apply_instruction(struct oracle *oracle, const ZydisDecodedInstruction *instruction,
			      const struct user_regs_struct *previous)
{
	struct shadow_frame *frame = shadow_stack_get_frame(&oracle->stack, oracle->stack.top_number);
	const struct bm_walk_branch branch = { previous->rip, oracle->regs.rip };
	bool is_in_handler = oracle->signal_state != OUTSIDE_HANDLER;

	switch (instruction->meta.category) {
	case ZYDIS_CATEGORY_CALL:
		shadow_stack_push_frame(&oracle->stack, branch.from + instruction->length, oracle->regs.rsp,
					false);
		oracle->last_call_step = oracle->step_count;
		break;
	case ZYDIS_CATEGORY_RET:
		if (shadow_stack_apply_return(&oracle->stack, branch.to, previous->rsp))
			oracle->signal_state = IN_TRAMPOLINE;
		break;
	case ZYDIS_CATEGORY_UNCOND_BR:
		/* The jump follows an epilogue. */
		if (frame && frame->slot_address == oracle->regs.rsp &&
		    oracle->step_count - oracle->last_call_step > PROLOGUE_LENGTH)
			frame->has_tail_call = true;
		if (instruction->raw.imm[0].is_relative)
			break;
		add_count(oracle, "samples", "nonlocal_jumps",
			  frame && frame->slot_address < oracle->regs.rsp);
		shadow_stack_apply_jump(&oracle->stack, oracle->regs.rsp);
		break;
	case ZYDIS_CATEGORY_COND_BR:
		if (branch.to == branch.from + instruction->length)
			return;
		break;
	case ZYDIS_CATEGORY_SYSCALL:
		if (oracle->signal_state == IN_TRAMPOLINE)
			oracle->signal_state = OUTSIDE_HANDLER;
		return;
	default:
		/* A coroutine is resumed as soon as its stack is in use, not at the later return. */
		if (oracle->regs.rsp - previous->rsp + FRAME_SIZE_MAX > 2 * FRAME_SIZE_MAX)
			shadow_stack_switch_stacks(&oracle->stack, oracle->regs.rsp);
		return;
	}
	advance_walks(oracle, branch, is_in_handler);
}

/* Runs instruction, or enters the signal handler instead. */
static int step_thread(struct oracle *oracle, const ZydisDecodedInstruction *instruction,
		       struct bm_error *err)
{
	const struct user_regs_struct previous = oracle->regs;
	struct tracee_thread *thread = &oracle->thread;
	uint64_t ip;

	if (oracle->can_deliver_signal && bm_hash_u64(~oracle->step_count) % SIGNAL_INTERVAL == 0)
		thread->signal = SIGUSR1;

	bool enters_handler = thread->signal;

	if (!tracee_step(&oracle->tracee, thread, &ip)) {
		oracle->can_deliver_signal = false;
		if (thread->signal == SIGUSR1 && !oracle->is_sampling)
			return start_sampling(oracle, err);
		return bm_fail(err, -ECHILD, "the command has exited or received signal %d", thread->signal);
	}
	ptrace(PTRACE_GETREGS, thread->tid, 0, &oracle->regs);
	oracle->step_count++;
	if (enters_handler) {
		shadow_stack_push_frame(&oracle->stack,
					(uint64_t)ptrace(PTRACE_PEEKDATA, thread->tid, oracle->regs.rsp, 0),
					oracle->regs.rsp, true);
		oracle->signal_state = IN_HANDLER;
	} else {
		apply_instruction(oracle, instruction, &previous);
	}
	oracle->can_deliver_signal = oracle->is_sampling && oracle->signal_state == OUTSIDE_HANDLER &&
				     instruction->meta.category != ZYDIS_CATEGORY_SYSCALL;
	return 0;
}

static int run_trials(struct oracle *oracle, json_int_t sample_count, uint64_t interval, struct bm_error *err)
{
	pid_t tid = oracle->thread.tid = oracle->tracee.child.pid;
	int rc = bm_walker_new(&oracle->walker, err);
	uint64_t ip;

	/* The thread stops within execve(), and the first step only completes that call. */
	if (!rc && (waitpid(tid, nullptr, 0) < 0 || !tracee_step(&oracle->tracee, &oracle->thread, &ip) ||
		    ptrace(PTRACE_GETREGS, tid, 0, &oracle->regs)))
		return bm_fail_errno(err, "cannot single-step process %d", tid);
	while (!rc && get_count(oracle, "walks", "total") < sample_count) {
		ZydisDisassembledInstruction instruction;

		if (!replay_disassemble_instruction(tid, oracle->regs.rip, &instruction))
			return bm_fail(err, -EINVAL, "cannot decode the instruction at %#llx",
				       oracle->regs.rip);
		if (oracle->is_sampling && bm_hash_u64(oracle->step_count) % interval == 0)
			rc = take_sample(oracle, instruction.info.meta.category, err);
		rc = rc ?: step_thread(oracle, &instruction.info, err);
	}
	return rc;
}

int main(int argc, char **argv)
{
	long sample_count = argc > 3 ? strtol(argv[1], nullptr, 10) : 0,
	     interval = argc > 3 ? strtol(argv[2], nullptr, 10) : 0;

	if (sample_count <= 0 || interval <= 0) {
		fputs("usage: stack_oracle SAMPLES GAP CMD...\n", stderr);
		return 2;
	}

	struct oracle oracle = { .results = json_pack("{s{} s{} s{} s{} s[]}", "samples", "ip_samples",
						      "walks", "undone_walks", "differences") };
	struct bm_error err;
	cpu_set_t one_cpu;

	/* Context switches on one CPU are several times faster than cross-CPU wakeups. */
	CPU_ZERO(&one_cpu);
	CPU_SET(sched_getcpu(), &one_cpu);
	sched_setaffinity(0, sizeof(one_cpu), &one_cpu);

	int rc = tracee_start(&oracle.tracee, argv + 3, &err)
			 ?: run_trials(&oracle, sample_count, (uint64_t)interval, &err);

	tracee_close(&oracle.tracee);
	if (rc)
		fprintf(stderr, "stack_oracle: %s\n", err.message);
	else
		json_dumpf(oracle.results, stdout, JSON_INDENT(1));

	int status = rc == -EPERM ? STATUS_SKIPPED
				  : rc || json_array_size(json_object_get(oracle.results, "differences"));

	json_decref(oracle.results);
	bm_vec_free(&oracle.pending_walks);
	bm_code_maps_free(&oracle.code_maps);
	bm_walker_free(oracle.walker);
	shadow_stack_free(&oracle.stack);
	return status;
}
