/* record_emitter.h: builds the record stream from ptrace events, replacing the kernel's sideband and the BPF
 * program. Each call refers to a stopped thread, and timestamps its records with the current time. */
#pragma once
#include "collector/options.h"
#include "common/perf_record_builder.h"

struct bm_record_emitter;
struct bm_rate_controller;
struct user_regs_struct;

/* Emits the ATTR record to sink, and tracks the suspended process pid from its exec on. controller must
 * outlive the emitter. Returns 0 and sets *out to an emitter that the caller owns, or returns -errno. */
[[nodiscard]] int bm_emitter_new(uint32_t pid, struct bm_rate_controller *controller,
				 const struct bm_collector_options *options, bm_record_fn *sink,
				 void *context, struct bm_record_emitter **out, struct bm_error *err);
/* Frees emitter. Accepts NULL. */
void bm_emitter_free(struct bm_record_emitter *emitter);

/* Emits the FORK record of thread tid in process pid. For a new thread of an existing process, parent equals
 * pid. Returns 0 or -errno. */
[[nodiscard]] int bm_emitter_handle_fork(struct bm_record_emitter *emitter, uint32_t pid, uint32_t tid,
					 uint32_t parent, struct bm_error *err);
/* Emits the COMM record for an exec in process pid, and evicts its cached mappings. Returns 0 or -errno. */
[[nodiscard]] int bm_emitter_handle_exec(struct bm_record_emitter *emitter, uint32_t pid,
					 struct bm_error *err);
/* Evicts process pid, whose last thread has exited. Returns 0 or -errno. */
[[nodiscard]] int bm_emitter_handle_exit(struct bm_record_emitter *emitter, uint32_t pid,
					 struct bm_error *err);
/* Makes the next sample of process pid read its mappings again. Call when it may have mapped code. */
void bm_emitter_invalidate_maps(struct bm_record_emitter *emitter, uint32_t pid);
/* Walks thread tid from regs and emits a sample with a weight of cpu_time nanoseconds. Skips the sample if
 * the process is unreadable. Returns 0 or -errno. */
[[nodiscard]] int bm_emitter_sample_thread(struct bm_record_emitter *emitter, uint32_t pid, uint32_t tid,
					   const struct user_regs_struct *regs, uint64_t cpu_time,
					   struct bm_error *err);
