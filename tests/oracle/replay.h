/* replay.h: single-steps a thread along the path that a walk predicted, and finds the first divergence. */
#pragma once
#include "bpf/walk/machine/path.h"
#include "tests/oracle/tracee.h"

#include <Zydis/Zydis.h>
#include <jansson.h>

constexpr uint64_t REPLAY_HISTORY_SIZE = 16;

struct replay {
	enum {
		REPLAY_MATCH,
		REPLAY_MISMATCH,
		REPLAY_SIGNALLED, /* A signal interrupted the replay before any divergence. */
	} result;
	bool is_in_vdso;	      /* at the last step */
	unsigned match_count;	      /* branches that matched */
	struct bm_walk_branch actual; /* the diverging step; to is 0 for a system call */
	uint64_t step_count;
	uint64_t history[REPLAY_HISTORY_SIZE]; /* the latest IPs, indexed by step number modulo the size */
};

/* Decodes the instruction at ip in thread tid. Returns false if it is unreadable or invalid. */
bool replay_disassemble_instruction(pid_t tid, uint64_t ip, ZydisDisassembledInstruction *instruction);
/* Single-steps thread, which is stopped at ip, and compares its branches with path. A path that ended early
 * must include every branch before path->last_ip. RDTSC and RDTSCP return timestamp_counter, as in the
 * walk. */
struct replay replay_path(struct tracee *tracee, struct tracee_thread *thread, uint64_t ip,
			  const struct bm_walk_path *path, uint64_t timestamp_counter);
/* Returns a new JSON array with the disassembly of replay->history in thread tid, oldest first. */
json_t *replay_disassemble_history(const struct replay *replay, pid_t tid);
/* Returns address in thread tid as a JSON string: "binary+0xoffset", or the address if it is unmapped. */
json_t *replay_format_address(pid_t tid, uint64_t address);
