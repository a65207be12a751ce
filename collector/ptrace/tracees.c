#include "collector/ptrace/tracees.h"

#ifdef __x86_64__
#include "collector/process/child_process.h"
#include "collector/process/procfs.h"
#include "collector/process/pseudo_file.h"
#include "collector/ptrace/deadline_heap.h"
#include "collector/ptrace/record_emitter.h"
#include "collector/ptrace/sample_schedule.h"
#include "collector/ptrace/stop_poller.h"
#include "collector/ptrace/syscall_restart.h"
#include "collector/ptrace/syscall_stops.h"
#include "collector/rate/rate_controller.h"
#include "common/hash_map.h"
#include "common/util.h"

#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>

constexpr uint64_t MICROSECOND = BM_SECOND / 1000000;
/* The cost of a sample to tracer and tracee together, for a small process on a virtual machine. */
constexpr uint64_t NOMINAL_COST = 150 * MICROSECOND;
/* A thread that takes longer than this to stop was descheduled or executing in the kernel. */
constexpr uint64_t STOP_DELAY_MAX = 50 * MICROSECOND;
constexpr uint64_t CLOSE_TIMEOUT = BM_SECOND / 5;
constexpr int SYSCALL_STOP = SIGTRAP | 0x80;

struct traced_thread {
	struct bm_syscall_state call; /* includes pid and tid */
	struct bm_schedule schedule;
	uint64_t queued_deadline; /* of its valid entry in deadlines; 0: it has none */
	uint64_t interrupt_time;  /* when PTRACE_INTERRUPT was sent; 0: none is pending */
};

struct bm_tracees {
	struct bm_child *command;
	struct bm_rate_controller *controller;
	struct bm_record_emitter *emitter;
	BM_VEC(struct traced_thread) threads;
	struct bm_hash_map thread_indices; /* TID to index in threads, plus one */
	bm_deadline_heap deadlines;
	struct bm_stop_poller poller;
	struct bm_syscall_context syscalls;
	uint32_t last_stopped_pid;
	bool is_closing;
};

static uint32_t get_tid(const void *context, size_t index)
{
	return ((const struct bm_tracees *)context)->threads.items[index].call.tid;
}

static struct traced_thread *find_thread(const struct bm_tracees *tracees, uint32_t tid)
{
	uint64_t index_plus_one = bm_hash_map_get(&tracees->thread_indices, tid);

	return index_plus_one ? &tracees->threads.items[index_plus_one - 1] : nullptr;
}

static void remove_thread(struct bm_tracees *tracees, uint32_t tid)
{
	struct traced_thread *thread = find_thread(tracees, tid);

	if (!thread)
		return;
	bm_hash_map_remove(&tracees->thread_indices, tid);
	*thread = tracees->threads.items[--tracees->threads.count];
	/* This cannot fail: after a removal, the hash map does not allocate. */
	if (thread->call.tid != tid)
		bm_hash_map_put(&tracees->thread_indices, thread->call.tid,
				(uint64_t)(thread - tracees->threads.items) + 1);
}

static int add_thread(struct bm_tracees *tracees, uint32_t pid, uint32_t tid, struct bm_error *err)
{
	const struct traced_thread thread = {
		.call = { .pid = pid, .tid = tid },
		.schedule = bm_schedule_create(bm_rate_update_period(tracees->controller),
					       bm_read_clock(CLOCK_MONOTONIC)),
	};

	if (!bm_vec_reserve(&tracees->threads, 1) ||
	    !bm_hash_map_put(&tracees->thread_indices, tid, tracees->threads.count + 1))
		return bm_fail_memory(err);
	tracees->threads.items[tracees->threads.count++] = thread;
	return 0;
}

/* An earlier heap entry is kept and requeued when it expires, so system calls do not grow the heap. */
static int queue_thread(struct bm_tracees *tracees, struct traced_thread *thread, uint64_t deadline,
			struct bm_error *err)
{
	if (thread->queued_deadline && thread->queued_deadline <= deadline)
		return 0;
	thread->queued_deadline = deadline;
	if (!bm_deadlines_push(&tracees->deadlines, (struct bm_deadline){ deadline, thread->call.tid }))
		return bm_fail_memory(err);
	return 0;
}

static void interrupt_thread(struct bm_tracees *tracees, struct traced_thread *thread)
{
	thread->interrupt_time = bm_read_clock(CLOCK_MONOTONIC);
	/* This fails only for an exiting thread, which waitpid() then reports. */
	ptrace(PTRACE_INTERRUPT, thread->call.tid, 0, 0);
	bm_poller_expect_event(&tracees->poller, (pid_t)thread->call.tid);
}

/* A thread that is still waiting for a CPU is polled with exponential backoff. */
static int interrupt_if_expired(struct bm_tracees *tracees, struct traced_thread *thread, uint64_t now,
				struct bm_error *err)
{
	struct bm_schedule *schedule = &thread->schedule;
	uint64_t deadline = bm_schedule_get_deadline(schedule);

	thread->queued_deadline = 0;
	if (!schedule->resume_time || thread->interrupt_time)
		return 0;
	if (deadline > now)
		return queue_thread(tracees, thread, deadline, err);
	if (!bm_schedule_check_progress(schedule, thread->call.tid))
		return queue_thread(tracees, thread,
				    now + schedule->period + (now - schedule->resume_time) / 2, err);
	interrupt_thread(tracees, thread);
	return 0;
}

static int interrupt_expired_threads(struct bm_tracees *tracees, uint64_t now, struct bm_error *err)
{
	int rc = 0;

	while (!rc && bm_deadlines_get_earliest(&tracees->deadlines) <= now) {
		struct bm_deadline entry = bm_deadlines_pop(&tracees->deadlines);
		struct traced_thread *thread = find_thread(tracees, entry.tid);

		if (thread && thread->queued_deadline == entry.time)
			rc = interrupt_if_expired(tracees, thread, now, err);
	}
	return rc;
}

/* Any stop completes a pending interrupt. If the thread is in the kernel (regs is NULL or indicates it), the
 * period is discarded, so that on average only user time is recorded. The rate controller measures the
 * tracer's CPU time itself, but not the time that the thread needs to stop and resume. */
static int sample_thread(struct bm_tracees *tracees, struct traced_thread *thread,
			 const struct user_regs_struct *regs, uint64_t stop_time, struct bm_error *err)
{
	uint32_t tid = thread->call.tid;
	uint64_t weight =
		bm_schedule_end_period(&thread->schedule, tid, bm_rate_update_period(tracees->controller));

	bm_rate_add_cost(tracees->controller, 2 * MIN(stop_time - thread->interrupt_time, STOP_DELAY_MAX));
	thread->interrupt_time = 0;
	if (!weight || !regs || tracees->is_closing || !bm_stop_is_in_user_code((pid_t)tid, regs))
		return 0;
	return bm_emitter_sample_thread(tracees->emitter, thread->call.pid, tid, regs, weight, err);
}

/* A new thread stops before it runs. That event and its creator's event arrive in either order. */
static int handle_new_thread(struct bm_tracees *tracees, uint32_t tid, struct bm_error *err)
{
	struct bm_proc_status status = { .pid = tracees->last_stopped_pid };

	/* Signal 0 tests whether tid belongs to the last stopped process, at a fraction of the cost of
	 * /proc. */
	if ((status.pid == tid || tgkill((pid_t)status.pid, (pid_t)tid, 0)) &&
	    !bm_proc_read_status(tid, &status))
		return 0;

	uint32_t parent = status.pid == tid ? status.parent_pid : status.pid;
	int rc = add_thread(tracees, status.pid, tid, err);

	return rc ?: bm_emitter_handle_fork(tracees->emitter, status.pid, tid, parent, err);
}

/* A thread that calls exec inherits the TID of its leader, and neither reports an exit. */
static int handle_exec(struct bm_tracees *tracees, uint32_t pid, struct bm_error *err)
{
	unsigned long former_tid = pid;

	ptrace(PTRACE_GETEVENTMSG, pid, 0, &former_tid);
	remove_thread(tracees, (uint32_t)former_tid);
	remove_thread(tracees, pid);
	return bm_emitter_handle_exec(tracees->emitter, pid, err) ?: add_thread(tracees, pid, pid, err);
}

/* The exit of a thread group leader is reported after those of all its threads. */
static int handle_exit(struct bm_tracees *tracees, pid_t tid, int status, struct bm_error *err)
{
	const struct traced_thread *thread = find_thread(tracees, (uint32_t)tid);
	bool is_leader = thread && thread->call.pid == thread->call.tid;
	int rc = is_leader ? bm_emitter_handle_exit(tracees->emitter, thread->call.pid, err) : 0;

	remove_thread(tracees, (uint32_t)tid);
	if (tid == tracees->command->pid && !tracees->command->has_exited) {
		tracees->command->status = status;
		tracees->command->has_exited = true;
	}
	return rc;
}

static bool is_stop_signal(int signal)
{
	return signal == SIGSTOP || signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU;
}

/* Reads *regs and restarts an interrupted call, unless signal would also interrupt it untraced. */
static bool read_and_fix_registers(pid_t tid, int signal, struct user_regs_struct *regs)
{
	if (ptrace(PTRACE_GETREGS, tid, 0, regs))
		return false;
	if (is_stop_signal(signal))
		bm_stop_preserve_eintr(tid, regs);
	else
		bm_stop_restart_call(tid, regs);
	return true;
}

/* Detaching interrupts a call that is about to execute, so threads are detached only between calls. */
static int resume_thread(struct bm_tracees *tracees, struct traced_thread *thread, int signal,
			 struct bm_error *err)
{
	enum bm_syscall_phase phase = thread->call.phase;
	uint32_t tid = thread->call.tid;

	if (tracees->is_closing && (phase == BM_PHASE_USER || phase == BM_PHASE_REWOUND)) {
		ptrace(PTRACE_DETACH, tid, 0, (long)signal);
		remove_thread(tracees, tid);
		return 0;
	}
	bm_syscall_resume(&tracees->syscalls, &thread->call, signal);
	bm_poller_expect_event(&tracees->poller, (pid_t)tid);
	if (phase != BM_PHASE_USER)
		return 0;
	thread->schedule.resume_time = bm_read_clock(CLOCK_MONOTONIC);
	return queue_thread(tracees, thread, bm_schedule_get_deadline(&thread->schedule), err);
}

/* Handles a stop of thread, and resumes it even if sampling fails. */
static int handle_tracked_stop(struct bm_tracees *tracees, struct traced_thread *thread, int event,
			       int signal, struct bm_error *err)
{
	uint64_t stop_time = bm_read_clock(CLOCK_MONOTONIC);
	pid_t tid = (pid_t)thread->call.tid;
	bool is_group_stop = event == PTRACE_EVENT_STOP && is_stop_signal(signal), can_sample = false;
	int delivered = event || signal == SYSCALL_STOP ? 0 : signal, rc = 0;
	struct user_regs_struct regs;
	unsigned long child_tid;

	tracees->last_stopped_pid = thread->call.pid;
	bm_schedule_pause(&thread->schedule, stop_time);
	if (signal == SYSCALL_STOP) {
		if (tracees->is_closing && thread->interrupt_time && thread->call.phase == BM_PHASE_EXECUTING)
			read_and_fix_registers(tid, 0, &regs);
		if (bm_syscall_handle_stop(&tracees->syscalls, &thread->call,
					   thread->interrupt_time || tracees->is_closing))
			bm_emitter_invalidate_maps(tracees->emitter, thread->call.pid);
	} else if (!event || event == PTRACE_EVENT_STOP) {
		can_sample = read_and_fix_registers(tid, signal, &regs) && event && !is_group_stop;
		bm_syscall_handle_user_stop(&tracees->syscalls, &thread->call, delivered);
	} else {
		thread->call.phase = BM_PHASE_EXECUTING;
		if (!ptrace(PTRACE_GETEVENTMSG, tid, 0, &child_tid))
			bm_poller_expect_event(&tracees->poller, (pid_t)child_tid);
	}
	if (thread->interrupt_time)
		rc = sample_thread(tracees, thread, can_sample ? &regs : nullptr, stop_time, err);
	if (is_group_stop) {
		ptrace(PTRACE_LISTEN, tid, 0, 0);
		return rc;
	}

	int resume_rc = resume_thread(tracees, thread, delivered, err);

	return rc ?: resume_rc;
}

static int handle_stop(struct bm_tracees *tracees, pid_t tid, int event, int signal, struct bm_error *err)
{
	int rc = 0;

	if (event == PTRACE_EVENT_EXEC)
		rc = handle_exec(tracees, (uint32_t)tid, err);
	else if (!find_thread(tracees, (uint32_t)tid))
		rc = handle_new_thread(tracees, (uint32_t)tid, err);

	struct traced_thread *thread = find_thread(tracees, (uint32_t)tid);

	if (thread && !rc)
		return handle_tracked_stop(tracees, thread, event, signal, err);
	ptrace(PTRACE_DETACH, tid, 0, (long)(event || signal == SYSCALL_STOP ? 0 : signal));
	return rc;
}

/* Handles one wait event, or waits for one at most until deadline. */
static int handle_wait_event(struct bm_tracees *tracees, uint64_t deadline, struct bm_error *err)
{
	siginfo_t info;
	int status;

	if (!bm_poller_peek_event(&tracees->poller, tracees->threads.count, deadline, &info))
		return bm_fail_errno(err, "%s: waitid() failed", tracees->command->name);
	if (!info.si_pid)
		return 0;
	/* Leave a signal-delivery stop unconsumed, so that the signal is still delivered if the tracer is
	 * killed. */
	if (info.si_code == CLD_TRAPPED && !(info.si_status >> 8))
		return handle_stop(tracees, info.si_pid, 0, info.si_status, err);
	if (waitpid(info.si_pid, &status, WNOHANG | __WALL | __WNOTHREAD) <= 0)
		return 0;
	if (WIFSTOPPED(status))
		return handle_stop(tracees, info.si_pid, status >> 16, WSTOPSIG(status), err);
	return handle_exit(tracees, info.si_pid, status, err);
}

int bm_tracees_run(struct bm_tracees *tracees, uint64_t deadline, struct bm_error *err)
{
	int rc = 0;

	bm_vec_each(thread, &tracees->threads)
		if (!thread->interrupt_time &&
		    bm_syscall_has_delayed_signal(&tracees->syscalls, &thread->call))
			interrupt_thread(tracees, thread);
	for (uint64_t now;
	     !rc && !tracees->command->has_exited && (now = bm_read_clock(CLOCK_MONOTONIC)) < deadline;) {
		rc = interrupt_expired_threads(tracees, now, err);

		uint64_t next_interrupt_time = bm_deadlines_get_earliest(&tracees->deadlines);

		rc = rc ?: handle_wait_event(tracees, MIN(deadline, next_interrupt_time), err);
	}
	return rc;
}

static int seize_command(const struct bm_child *command, struct bm_error *err)
{
	const long ptrace_options = PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK |
				    PTRACE_O_TRACEEXEC | PTRACE_O_TRACESYSGOOD;
	char scope[16];

	if (!ptrace(PTRACE_SEIZE, command->pid, 0, ptrace_options))
		return 0;

	int rc = bm_fail_errno(err, "%s: cannot fall back to ptrace sampling: PTRACE_SEIZE failed",
			       command->name);

	bm_pseudo_file_read(scope, sizeof(scope), "/proc/sys/kernel/yama/ptrace_scope");
	if (strtol(scope, nullptr, 10) > 1)
		bm_error_add_line(err, "kernel.yama.ptrace_scope is %s; it must be 0 or 1", scope);
	else
		bm_error_add_line(err, "allow ptrace in the seccomp or security profile (Docker: --cap-add "
				       "SYS_PTRACE), and do not run under a debugger or strace -f");
	bm_error_add_line(err, "or grant CAP_BPF and CAP_PERFMON; see \"Privileges\" in docs/recording.md");
	return rc;
}

int bm_tracees_open(struct bm_child *command, const struct bm_collector_options *options, bm_record_fn *sink,
		    void *context, struct bm_tracees **out, struct bm_error *err)
{
	const struct bm_rate_options rate_options = { .source = BM_SOURCE_WALK,
						      .has_call_stacks = options->has_call_stacks,
						      .budget = options->overhead,
						      .frequency = options->frequency,
						      .nominal_cost = NOMINAL_COST };
	struct bm_tracees *tracees = calloc(1, sizeof(*tracees));

	if (!tracees)
		return bm_fail_memory(err);
	tracees->command = command;
	tracees->poller = (struct bm_stop_poller){ .get_tid = get_tid, .context = tracees };
	tracees->controller = bm_rate_controller_new(&rate_options);

	/* The command is added to threads at its exec, so it is not sampled earlier. */
	int rc = tracees->controller ? seize_command(command, err) : bm_fail_memory(err);

	if (!rc)
		rc = bm_emitter_new((uint32_t)command->pid, tracees->controller, options, sink, context,
				    &tracees->emitter, err);
	if (rc)
		bm_tracees_close(tracees);
	else
		*out = tracees;
	return rc;
}

static bool needs_detaching(const struct traced_thread *thread)
{
	return thread->interrupt_time || thread->call.mask.added || thread->call.phase == BM_PHASE_SKIPPING ||
	       thread->call.phase == BM_PHASE_REWOUND;
}

static void wait_for_detaching(struct bm_tracees *tracees)
{
	uint64_t deadline = bm_read_clock(CLOCK_MONOTONIC) + CLOSE_TIMEOUT;
	struct bm_error ignored;

	for (size_t count = tracees->threads.count; count && bm_read_clock(CLOCK_MONOTONIC) < deadline;) {
		if (needs_detaching(&tracees->threads.items[count - 1]))
			handle_wait_event(tracees, deadline, &ignored);
		else
			count--;
		count = MIN(count, tracees->threads.count);
	}
}

/* Restoring a signal mask requires a stop. A transfer is never interrupted for it, as that would lose
 * data. */
static void detach_threads(struct bm_tracees *tracees)
{
	tracees->is_closing = true;
	bm_vec_each(thread, &tracees->threads)
		if (thread->schedule.resume_time)
			interrupt_thread(tracees, thread);
	wait_for_detaching(tracees);
	bm_vec_each(thread, &tracees->threads)
		if (thread->call.mask.added && !thread->call.mask.is_transfer)
			interrupt_thread(tracees, thread);
	wait_for_detaching(tracees);
}

void bm_tracees_close(struct bm_tracees *tracees)
{
	if (!tracees)
		return;
	detach_threads(tracees);
	bm_vec_free(&tracees->deadlines);
	bm_emitter_free(tracees->emitter);
	bm_rate_controller_free(tracees->controller);
	bm_vec_free(&tracees->threads);
	bm_hash_map_free(&tracees->thread_indices);
	free(tracees);
}
#endif
