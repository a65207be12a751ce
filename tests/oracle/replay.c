#include "tests/oracle/replay.h"

#include "collector/process/procfs.h"

#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#define SIGNAL_BIT(number) (UINT64_C(1) << ((number) - 1))

bool replay_disassemble_instruction(pid_t tid, uint64_t ip, ZydisDisassembledInstruction *instruction)
{
	uint8_t bytes[ZYDIS_MAX_INSTRUCTION_LENGTH];
	const struct iovec local = { bytes, sizeof(bytes) }, remote = { (void *)ip, sizeof(bytes) };
	ssize_t size = process_vm_readv(tid, &local, 1, &remote, 1, 0);

	return size > 0 && ZYAN_SUCCESS(ZydisDisassembleIntel(ZYDIS_MACHINE_MODE_LONG_64, ip, bytes,
							      (size_t)size, instruction));
}

/* Returns whether step is a taken branch. For a conditional branch to the next instruction that cannot be
 * observed, so is_predicted decides. */
static bool was_taken(const ZydisDecodedInstruction *instruction, struct bm_walk_branch step,
		      bool is_predicted)
{
	switch (instruction->meta.category) {
	case ZYDIS_CATEGORY_CALL:
	case ZYDIS_CATEGORY_RET:
	case ZYDIS_CATEGORY_UNCOND_BR:
		return true;
	case ZYDIS_CATEGORY_COND_BR:
		return step.to != step.from + instruction->length ||
		       (is_predicted && !instruction->raw.imm[0].value.s);
	default:
		return false;
	}
}

/* Replaces the result of the RDTSC or RDTSCP that thread tid has just run with value. */
static void set_timestamp_counter(pid_t tid, uint64_t value)
{
	ptrace(PTRACE_POKEUSER, tid, offsetof(struct user, regs.rax), value & UINT32_MAX);
	ptrace(PTRACE_POKEUSER, tid, offsetof(struct user, regs.rdx), value >> 32);
}

static struct replay step_along_path(struct tracee *tracee, struct tracee_thread *thread, uint64_t ip,
				     const struct bm_walk_path *path, uint64_t timestamp_counter)
{
	struct replay replay = { .history = { ip }, .step_count = 1, .result = REPLAY_MISMATCH };

	while (replay.match_count < path->count || (path->end != BM_END_FULL_DEPTH && ip != path->last_ip)) {
		const struct bm_walk_branch *next =
			replay.match_count < path->count ? &path->branches[replay.match_count] : nullptr;
		ZydisDisassembledInstruction instruction;

		replay.actual = (struct bm_walk_branch){ .from = ip };
		replay.is_in_vdso = ip - tracee->vdso_start < tracee->vdso_size;
		if (!replay_disassemble_instruction(thread->tid, ip, &instruction) ||
		    instruction.info.meta.category == ZYDIS_CATEGORY_SYSCALL)
			return replay;
		if (!tracee_step(tracee, thread, &ip)) {
			replay.result = REPLAY_SIGNALLED;
			return replay;
		}
		if (instruction.info.mnemonic == ZYDIS_MNEMONIC_RDTSC ||
		    instruction.info.mnemonic == ZYDIS_MNEMONIC_RDTSCP)
			set_timestamp_counter(thread->tid, timestamp_counter);
		replay.actual.to = ip;
		if (ip != replay.actual.from) /* A REP instruction stays at the same IP for each iteration. */
			replay.history[replay.step_count++ % REPLAY_HISTORY_SIZE] = ip;

		bool is_predicted = next && next->from == replay.actual.from && next->to == ip;

		if (was_taken(&instruction.info, replay.actual, is_predicted) != is_predicted)
			return replay;
		replay.match_count += is_predicted;
	}
	replay.result = REPLAY_MATCH;
	return replay;
}

struct replay replay_path(struct tracee *tracee, struct tracee_thread *thread, uint64_t ip,
			  const struct bm_walk_path *path, uint64_t timestamp_counter)
{
	/* Block signals during the replay, except the synchronous ones. */
	uint64_t saved_mask, mask = ~(SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) |
				      SIGNAL_BIT(SIGFPE) | SIGNAL_BIT(SIGILL));
	cpu_set_t tracer_cpus, tracee_cpus, one_cpu;

	/* Context switches on one CPU are several times faster than cross-CPU wakeups. */
	CPU_ZERO(&one_cpu);
	CPU_SET(sched_getcpu(), &one_cpu);
	sched_getaffinity(0, sizeof(tracer_cpus), &tracer_cpus);
	sched_getaffinity(thread->tid, sizeof(tracee_cpus), &tracee_cpus);
	sched_setaffinity(0, sizeof(one_cpu), &one_cpu);
	sched_setaffinity(thread->tid, sizeof(one_cpu), &one_cpu);
	ptrace(PTRACE_GETSIGMASK, thread->tid, sizeof(saved_mask), &saved_mask);
	ptrace(PTRACE_SETSIGMASK, thread->tid, sizeof(mask), &mask);

	struct replay replay = step_along_path(tracee, thread, ip, path, timestamp_counter);

	ptrace(PTRACE_SETSIGMASK, thread->tid, sizeof(saved_mask), &saved_mask);
	sched_setaffinity(thread->tid, sizeof(tracee_cpus), &tracee_cpus);
	sched_setaffinity(0, sizeof(tracer_cpus), &tracer_cpus);
	return replay;
}

json_t *replay_format_address(pid_t tid, uint64_t address)
{
	struct bm_proc_maps maps = {};
	struct bm_error ignored;
	json_t *name = nullptr;

	bm_proc_read_thread_maps((uint32_t)tid, &maps, &ignored);
	bm_vec_each(mapping, &maps.mappings) {
		const struct bm_mmap_record *map = &mapping->fixed.map;

		if (!name && address - map->start < map->length)
			name = json_sprintf("%s+%#" PRIx64, mapping->name,
					    address - map->start + map->offset);
	}
	bm_proc_free_maps(&maps);
	return name ? name : json_sprintf("%#" PRIx64, address);
}

json_t *replay_disassemble_history(const struct replay *replay, pid_t tid)
{
	json_t *lines = json_array();

	for (uint64_t i = replay->step_count < REPLAY_HISTORY_SIZE ? 0
								   : replay->step_count - REPLAY_HISTORY_SIZE;
	     i < replay->step_count; i++) {
		uint64_t ip = replay->history[i % REPLAY_HISTORY_SIZE];
		ZydisDisassembledInstruction instruction;

		json_array_append_new(lines,
				      json_sprintf("%" PRIx64 ": %s", ip,
						   replay_disassemble_instruction(tid, ip, &instruction)
							   ? instruction.text
							   : "?"));
	}
	return lines;
}
