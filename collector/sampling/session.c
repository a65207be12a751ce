#include "collector/sampling/session.h"

#include "collector/output/record_sink.h"
#include "collector/output/ring_writer.h"
#include "collector/process/child_process.h"
#include "collector/process/process_tracker.h"
#include "collector/rate/rate_controller.h"
#include "collector/sampling/bpf_sampler.h"
#include "collector/sampling/provisional_walks.h"
#include "collector/sampling/register_capture.h"
#include "collector/sampling/reorder_queue.h"
#include "collector/sampling/sampling_timers.h"
#include "collector/sampling/sideband_reader.h"
#include "collector/sampling/target_discovery.h"
#include "collector/sampling/throttle_monitor.h"
#include "collector/stack/code_maps.h"
#include "common/util.h"

#include <inttypes.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

constexpr uint64_t MILLISECOND = BM_SECOND / 1000;
constexpr uint64_t ROUND_TIME_MIN = 100 * MILLISECOND;
constexpr uint64_t ROUND_TIME_MAX = 990 * MILLISECOND;
/* A wake-up with cold caches costs about 0.5 ms, which should be 1/20 of the budget of a round. */
constexpr uint64_t ROUND_BUDGET = 10 * MILLISECOND;
/* A record is timestamped shortly before it appears in its buffer, so newer records are deferred one
 * round. */
constexpr uint64_t REORDER_DELAY = 5 * MILLISECOND;
constexpr uint64_t SWEEP_INTERVAL = BM_SECOND;
/* How long a provisional walk waits for its preempted thread to resume before it is emitted unmerged. */
constexpr uint64_t CAPTURE_TIMEOUT = 250 * MILLISECOND;

/* Records pass from sampler and sideband through queue, tracker and emit_record() to sink. */
struct bm_session {
	struct bm_collector_options options; /* frequency is the maximum that will be used */
	struct bm_child *command;
	bm_pid_vec initial_pids; /* the target's processes at the start */
	struct bm_perf_events events;
	struct bm_sampler *sampler;
	struct bm_walk_service *service; /* owned by sampler; NULL unless the source is the walker */
	struct bm_perf_events sideband;
	int epoll_fd;

	struct bm_reorder_queue queue;
	struct bm_tracker tracker;
	struct bm_code_maps code_maps; /* empty without call stacks */
	struct bm_rate_controller *controller;
	struct bm_timers timers;
	struct bm_throttle_monitor monitor;
	struct bm_record_sink *sink;
	uint64_t watermark, last_sweep_time;
};

/* Fills *chain for sample, a record with a stack snapshot. path is its walk, or NULL. */
static void compute_call_chain(struct bm_session *session, const struct bm_sample_record *sample,
			       const struct bm_walk_path *path, struct bm_sample_chain *chain)
{
	if (path) {
		bm_call_chain_compute_for_walk(&session->code_maps, sample, path,
					       &((const struct bm_walk_record *)sample)->stack, chain);
		return;
	}

	const struct bm_branch_stack_sample *hardware =
		session->events.source == BM_SOURCE_HARDWARE ? (const void *)sample : nullptr;
	const struct bm_stack_snapshot *snapshot =
		hardware ? &hardware->snapshot : &((const struct bm_ip_stack_sample *)sample)->snapshot;

	bm_call_chain_compute_for_sample(&session->code_maps, sample,
					 hardware ? hardware->branches.entries : nullptr,
					 hardware ? hardware->branches.count : 0, snapshot, chain);
	bm_rate_add_cost(session->controller, snapshot->nanoseconds);
}

/* Receives every record of the target, in time order. */
static int emit_record(void *context, const struct perf_event_header *record, struct bm_error *err)
{
	struct bm_session *session = context;
	bool is_walk = record->type == BM_RECORD_WALK;

	if (session->service && !is_walk)
		bm_walk_service_handle_record(session->service, record);
	if (!is_walk && record->type != PERF_RECORD_SAMPLE)
		return bm_record_sink_add(session->sink, record, err);

	struct bm_sample_record sample = *(const struct bm_sample_record *)record;
	struct bm_walk_path path;
	int rc = is_walk ? bm_walk_service_read_path(session->service, (const void *)record, &path, err) : 0;

	sample.period = bm_timers_charge_sample(&session->timers, &sample, is_walk ? path.nanoseconds : 0);
	if (rc)
		return rc;

	struct bm_sample_chain chain_buffer,
		*chain = session->options.has_call_stacks ? &chain_buffer : nullptr;

	if (chain)
		compute_call_chain(session, (const void *)record, is_walk ? &path : nullptr, chain);
	if (session->events.source == BM_SOURCE_HARDWARE) {
		bm_monitor_count_stack(&session->monitor, (const void *)record);
		return bm_rate_emit_hardware_sample(session->controller, (const void *)record, chain,
						    sample.period, bm_record_sink_add, session->sink, err);
	}
	return bm_rate_emit_sample(session->controller, &sample, is_walk ? &path : nullptr, chain,
				   bm_record_sink_add, session->sink, err);
}

/* Two descriptors for each CPU can exceed the default soft RLIMIT_NOFILE. */
static void raise_file_limit(void)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_NOFILE, &limit)) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
}

static bool watch_fd(const struct bm_session *session, int fd)
{
	/* Without EPOLLET, a single sample would make the BPF ring buffer readable. */
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };

	return !epoll_ctl(session->epoll_fd, EPOLL_CTL_ADD, fd, &event);
}

static int create_epoll(struct bm_session *session, struct bm_error *err)
{
	if (session->epoll_fd >= 0)
		close(session->epoll_fd);
	session->epoll_fd = epoll_create1(EPOLL_CLOEXEC);

	bool is_registered = session->epoll_fd >= 0 && watch_fd(session, bm_sampler_get_fd(session->sampler));

	bm_vec_each(fd, &session->sideband.fds)
		is_registered = is_registered && watch_fd(session, *fd);
	if (session->command->pid && session->command->pidfd >= 0)
		is_registered = is_registered && watch_fd(session, session->command->pidfd);
	return is_registered ? 0 : bm_fail_errno(err, "cannot add the kernel buffers to an epoll set");
}

static int open_sampler(struct bm_session *session, struct bm_error *err)
{
	int rc = bm_perf_events_open_sampling(&session->events, &session->options, err);

	if (rc)
		return rc;
	session->options.frequency = session->events.frequency;
	rc = bm_sampler_open(&session->options, &session->events, &session->sampler, err);
	session->service = rc ? nullptr : bm_sampler_get_walk_service(session->sampler);
	return rc;
}

static int open_source(struct bm_session *session, struct bm_error *err)
{
	int rc = open_sampler(session, err);

	/* EPERM means a missing privilege; the verifier returns other codes, including EACCES. */
	if (!rc || rc == -EPERM || session->options.source != BM_REQUESTED_AUTO ||
	    session->events.source != BM_SOURCE_WALK)
		return rc;

	const struct bm_error cause = *err;

	bm_perf_events_close(&session->events);
	session->options.source = BM_REQUESTED_IP;
	rc = open_sampler(session, err);
	if (!rc)
		bm_warn(session->options.logger, "falling back to IP samples instead of walks: %s",
			cause.message);
	return rc;
}

static int create_rate_controller(struct bm_session *session, struct bm_error *err)
{
	session->controller = bm_rate_controller_new(&session->events.rate_options);
	session->timers = (struct bm_timers){
		.events = &session->events,
		.controller = session->controller,
		.sampler = session->sampler,
		.clock_offset = bm_sampler_get_time(session->sampler) - bm_read_clock(CLOCK_MONOTONIC),
	};
	session->tracker.clock_offset = session->timers.clock_offset;
	bm_sampler_set_period(session->sampler, bm_rate_get_base_period(&session->events.rate_options));
	session->monitor =
		(struct bm_throttle_monitor){ .timers = &session->timers, .logger = session->options.logger };
	return session->controller ? 0 : bm_fail_memory(err);
}

int bm_session_open(const struct bm_collector_options *options, struct bm_child *command,
		    struct bm_session **out, struct bm_error *err)
{
	struct bm_session *session = calloc(1, sizeof(*session));

	if (!session)
		return bm_fail_memory(err);
	session->options = *options;
	session->command = command;
	session->epoll_fd = -1;
	session->tracker = (struct bm_tracker){
		.sink = emit_record,
		.context = session,
		.observer = options->has_call_stacks ? bm_code_maps_handle_record : nullptr,
		.observer_context = &session->code_maps,
		.logger = options->logger,
		.tracks_all = options->target == BM_TARGET_ALL,
		.own_pid = (uint32_t)getpid(),
	};
	raise_file_limit();

	int rc = open_source(session, err);

	rc = rc ?: create_rate_controller(session, err);
	/* Start the sideband before reading /proc, so that no change is missed between the two. */
	rc = rc ?: bm_perf_events_open_sideband(&session->sideband, err);
	rc = rc ?: bm_targets_find(options, session->sampler, &session->initial_pids, err);
	rc = rc ?: create_epoll(session, err);
	if (rc)
		bm_session_close(session);
	else
		*out = session;
	return rc;
}

static int emit_attr(struct bm_session *session, struct bm_error *err)
{
	struct perf_event_attr attr = session->events.attr;
	union bm_record_buffer buffer;

	bm_rate_describe_event(session->controller, &attr);
	return bm_record_sink_add(session->sink, bm_record_make_attr(&buffer, &attr), err);
}

static int start_sampling(struct bm_session *session, struct bm_error *err)
{
	uint32_t command_pid = (uint32_t)session->command->pid;
	int rc = emit_attr(session, err);

	bm_sampler_calibrate_tsc(session->sampler);
	for (size_t i = 0; !rc && i < session->initial_pids.count; i++)
		rc = bm_tracker_add_running(&session->tracker, session->initial_pids.items[i], err);
	rc = rc ?: bm_timers_start(&session->timers, err);
	rc = rc ?: bm_batcher_flush(&session->sink->batcher, err);
	bm_sampler_calibrate_tsc(session->sampler);
	if (rc || !command_pid)
		return rc;
	rc = bm_tracker_add_suspended(&session->tracker, command_pid, err);
	rc = rc ?: bm_sampler_add_target(session->sampler, command_pid, err);
	return rc ?: bm_child_resume(session->command, err);
}

static int queue_loss(struct bm_session *session, uint32_t type, uint64_t count, uint64_t time,
		      struct bm_error *err)
{
	union bm_record_buffer buffer;

	bm_record_make_loss(&buffer, type, count, time);
	return count ? bm_reorder_queue_add(&session->queue, &buffer.header, err) : 0;
}

static int drain_buffers(struct bm_session *session, uint64_t now, struct bm_error *err)
{
	int rc = bm_sideband_drain(&session->sideband, bm_reorder_queue_add, &session->queue, err);

	rc = rc ?: bm_sampler_drain(session->sampler, bm_reorder_queue_add, &session->queue, err);

	uint64_t lost_count = bm_sampler_consume_lost_count(session->sampler);

	return rc ?: queue_loss(session, PERF_RECORD_LOST_SAMPLES, lost_count, now, err);
}

/* Queues the provisional walks older than cutoff, and lowers *watermark below the remaining ones. */
static int expire_provisional_walks(struct bm_session *session, uint64_t cutoff, uint64_t *watermark,
				    struct bm_error *err)
{
	if (!session->service)
		return 0;

	struct bm_provisional_walks *walks = bm_walk_service_get_provisional_walks(session->service);
	int rc = bm_provisional_expire_walks(walks, cutoff, bm_reorder_queue_add, &session->queue, err);

	*watermark = MIN(*watermark, bm_provisional_get_oldest_time(walks) - 1);
	/* Waking a preemptor costs an interrupt. The rate controller measures the preemptors' CPU time
	 * itself. */
	bm_rate_add_cost(session->controller,
			 bm_provisional_consume_cost(walks, session->timers.interrupt_cost));
	return rc;
}

/* Queues a LOST record: sideband records are missed while reopening, and were on newly online CPUs. */
static int reopen_events(struct bm_session *session, struct bm_error *err)
{
	int rc = bm_sideband_drain(&session->sideband, bm_reorder_queue_add, &session->queue, err);

	if (session->service)
		bm_capture_stop(bm_walk_service_get_capture(session->service));
	bm_perf_events_close(&session->sideband);
	rc = rc ?: bm_perf_events_open_sideband(&session->sideband, err);
	rc = rc ?: queue_loss(session, PERF_RECORD_LOST, 1, bm_sampler_get_time(session->sampler), err);
	rc = rc ?: bm_perf_events_reopen(&session->events, err);
	rc = rc ?: bm_sampler_attach(session->sampler, &session->events, err);
	rc = rc ?: create_epoll(session, err);
	return rc ?: bm_timers_start(&session->timers, err);
}

/* Continues sampling after the cgroup is recreated or the set of online CPUs changes. */
static int handle_host_changes(struct bm_session *session, struct bm_error *err)
{
	if (session->options.target == BM_TARGET_CGROUP)
		bm_sampler_update_cgroup(session->sampler, session->options.cgroup);
	return bm_sampler_consume_cpu_change(session->sampler) ? reopen_events(session, err) : 0;
}

/* Publishes statistics to the ring's reader and, on request, emits the attributes and mappings again. */
static int update_ring_reader(struct bm_session *session, uint64_t now, struct bm_error *err)
{
	struct bm_ring_writer *ring = session->sink->batcher.ring;
	uint64_t cost, sampled_time;

	bm_rate_get_stats(session->controller, &cost, &sampled_time);
	bm_ring_writer_set_stats(ring, bm_read_clock(CLOCK_REALTIME) - now, cost, sampled_time);
	if (!bm_ring_writer_consume_resync(ring))
		return 0;
	bm_tracker_invalidate(&session->tracker);
	return emit_attr(session, err);
}

static int run_round(struct bm_session *session, bool is_last, struct bm_error *err)
{
	uint64_t now = bm_sampler_get_time(session->sampler), watermark = now - REORDER_DELAY;
	uint64_t cutoff = is_last ? UINT64_MAX : now - CAPTURE_TIMEOUT;
	int rc = update_ring_reader(session, now, err) ?: drain_buffers(session, now, err);

	rc = rc ?: expire_provisional_walks(session, cutoff, &watermark, err);
	bm_sampler_calibrate_tsc(session->sampler);

	/* Flush buffered records first, so that recovery precedes the first samples that fit in the ring. */
	rc = rc ?: bm_batcher_flush(&session->sink->batcher, err);
	if (!rc && bm_record_sink_can_report_loss(session->sink)) {
		bm_tracker_invalidate(&session->tracker);
		rc = bm_record_sink_report_loss(session->sink, session->watermark, err);
	}
	if (!rc)
		rc = bm_reorder_queue_drain(&session->queue, is_last ? UINT64_MAX : watermark,
					    bm_tracker_process_record, &session->tracker, err);
	session->watermark = watermark;
	if (watermark > session->last_sweep_time + SWEEP_INTERVAL) {
		/* If a full ring dropped an exit record, the reader would never free that process. */
		if (!session->sink->batcher.backlog_size)
			rc = rc ?: bm_tracker_sweep(&session->tracker, watermark, err);
		if (session->service)
			bm_walk_service_sweep(session->service);
		session->last_sweep_time = bm_sampler_get_time(session->sampler);
	}
	return rc ?: bm_record_sink_end_round(session->sink, err);
}

static bool has_target_exited(struct bm_session *session)
{
	if (session->options.target == BM_TARGET_COMMAND)
		return bm_child_has_exited(session->command);
	return session->options.target == BM_TARGET_PIDS && !bm_targets_has_live_process(session->sampler);
}

/* Serves translation requests until deadline, until a buffer reaches its threshold or until the command
 * exits. */
static int sleep_until(struct bm_session *session, uint64_t deadline, struct bm_error *err)
{
	struct pollfd fds[] = { { .fd = session->epoll_fd, .events = POLLIN },
				{ .fd = session->service ? bm_walk_service_get_fd(session->service) : -1,
				  .events = POLLIN } };
	struct epoll_event ready[64];
	int rc = 0;

	/* The timeout of epoll_wait() is in milliseconds, too coarse to align with a timer tick. */
	for (uint64_t now; !rc && !fds[0].revents && (now = bm_read_clock(CLOCK_MONOTONIC)) < deadline;) {
		const struct timespec timeout = { .tv_nsec = (long)(deadline - now) };

		if (ppoll(fds, BM_COUNT(fds), &timeout, nullptr) <= 0)
			break;
		if (fds[0].revents)
			epoll_wait(session->epoll_fd, ready, BM_COUNT(ready), 0);
		if (fds[1].revents)
			rc = bm_walk_service_handle_requests(session->service, err);
	}
	return rc;
}

/* Early rounds are short, so that the rate converges quickly and a short target's exit is detected soon. */
static uint64_t compute_round_time(const struct bm_session *session, uint64_t elapsed)
{
	double budget = session->options.overhead;
	uint64_t budget_interval = budget > 0 ? (uint64_t)(ROUND_BUDGET / budget) : 0;

	return MAX(MIN(MIN(budget_interval, elapsed / 4), ROUND_TIME_MAX), ROUND_TIME_MIN);
}

static int run_rounds(struct bm_session *session, struct bm_error *err)
{
	uint64_t start_time = bm_read_clock(CLOCK_MONOTONIC);
	uint64_t deadline = bm_add_sat(start_time, session->options.duration ?: UINT64_MAX);
	int rc = 0;

	for (uint64_t now; !rc && (now = bm_read_clock(CLOCK_MONOTONIC)) < deadline;) {
		uint64_t latest = now + compute_round_time(session, now - start_time);
		uint64_t wakeup_time = bm_timers_get_wakeup_time(&session->timers, now, latest);

		rc = sleep_until(session, MIN(wakeup_time, deadline), err);
		if (rc || atomic_load(session->options.stop) || has_target_exited(session))
			break;
		bm_monitor_check_limits(&session->monitor, &session->events);
		rc = bm_timers_adjust_period(&session->timers, err) ?: run_round(session, false, err);
		rc = rc ?: handle_host_changes(session, err);
	}
	return rc;
}

int bm_session_run(struct bm_session *session, struct bm_record_sink *sink, struct bm_error *err)
{
	session->sink = sink;

	int rc = start_sampling(session, err) ?: run_rounds(session, err);

	rc = rc ?: bm_perf_events_control(&session->events, PERF_EVENT_IOC_DISABLE, 0, err);
	rc = rc ?: run_round(session, true, err);

	uint64_t lost_target_count = bm_sampler_count_lost_targets(session->sampler);

	bm_monitor_report_totals(&session->monitor);
	if (!rc && lost_target_count)
		bm_warn(session->options.logger,
			"%" PRIu64
			" child processes were not sampled because the target set was full; --cgroup has no limit",
			lost_target_count);
	return rc;
}

int bm_session_probe_capture(struct bm_session *session, struct bm_error *err)
{
	return bm_capture_probe(bm_walk_service_get_capture(session->service), err);
}

void bm_session_close(struct bm_session *session)
{
	if (!session)
		return;
	if (session->epoll_fd >= 0)
		close(session->epoll_fd);
	bm_perf_events_close(&session->events);
	bm_perf_events_close(&session->sideband);
	bm_sampler_close(session->sampler);
	bm_vec_free(&session->initial_pids);
	bm_reorder_queue_free(&session->queue);
	bm_tracker_free(&session->tracker);
	bm_code_maps_free(&session->code_maps);
	bm_rate_controller_free(session->controller);
	free(session);
}
