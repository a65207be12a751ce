#include "collector/sampling/perf_events.h"

#include "collector/process/capabilities.h"
#include "collector/process/pseudo_file.h"
#include "collector/rate/hardware_period.h"
#include "collector/sampling/pmu_self_test.h"
#include "common/util.h"

#include <bpf/libbpf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

/* Limit on the hardware samples per second, over all CPUs, under an overhead budget. This is about 50 MB/s,
 * which one ring buffer and one thread must process. */
constexpr unsigned HOST_FREQUENCY_MAX = 64000;
constexpr size_t THROTTLE_RECORD_SIZE = sizeof(struct perf_event_header) + 3 * sizeof(uint64_t);

int bm_count_possible_cpus(struct bm_error *err)
{
	int count = libbpf_num_possible_cpus();

	return count < 0 ? bm_fail(err, count, "cannot read /sys/devices/system/cpu/possible") : count;
}

static int open_on_cpus(struct bm_perf_events *events, const struct bm_pmu_event *event, struct bm_error *err)
{
	int cpu_count = bm_count_possible_cpus(err);

	if (cpu_count < 0)
		return cpu_count;
	if (!bm_vec_reserve(&events->fds, (size_t)cpu_count))
		return bm_fail_memory(err);
	events->attr.type = event->type;
	events->attr.config = event->config;
	for (int cpu = 0; cpu < cpu_count; cpu++) {
		if (!bm_pmu_has_cpu(event, (unsigned)cpu))
			continue;

		int fd = bm_perf_event_open(&events->attr, -1, cpu);

		if (fd >= 0)
			events->fds.items[events->fds.count++] = fd;
		else if (errno != ENODEV) /* ENODEV: the CPU is offline */
			return bm_fail_privileged_call(err, -errno, "open perf events");
	}
	return events->fds.count ? 0 : bm_fail(err, -ENODEV, "cannot open perf events: no CPU accepts them");
}

static void prepare_sampling(struct bm_perf_events *events, enum bm_source source)
{
	events->source = events->rate_options.source = source;
	events->attr = bm_attr_make_sampling(source);
	events->attr.sample_period = bm_rate_get_base_period(&events->rate_options);
	events->frequency = (unsigned)MAX(BM_SECOND / events->attr.sample_period, 1);
}

static int map_buffers(struct bm_perf_events *events, size_t data_size, int protection, struct bm_error *err)
{
	if (!bm_vec_reserve(&events->buffers, events->fds.count))
		return bm_fail_memory(err);
	events->mapping_size = (size_t)getpagesize() + data_size;
	bm_vec_each(fd, &events->fds) {
		void *buffer = mmap(nullptr, events->mapping_size, protection, MAP_SHARED, *fd, 0);

		if (buffer == MAP_FAILED)
			return bm_fail_errno(
				err,
				"cannot map a perf buffer of %zu bytes (exceeding "
				"kernel.perf_event_mlock_kb and `ulimit -l` requires CAP_IPC_LOCK)",
				events->mapping_size);
		events->buffers.items[events->buffers.count++] = buffer;
	}
	return 0;
}

/* Closes events if rc is nonzero. Returns rc. */
static int close_on_error(struct bm_perf_events *events, int rc)
{
	if (rc)
		bm_perf_events_close(events);
	return rc;
}

uint64_t bm_perf_events_consume_throttle_count(struct bm_perf_events *events)
{
	uint64_t total = 0, previous_total = events->reported_throttle_count;

	/* Each THROTTLE record is followed by an UNTHROTTLE record. */
	bm_vec_each(buffer, &events->buffers) {
		uint64_t head = __atomic_load_n(&(*buffer)->data_head, __ATOMIC_RELAXED);

		total += (head / THROTTLE_RECORD_SIZE + 1) / 2;
	}
	events->reported_throttle_count = total;
	return total - previous_total;
}

static int open_hardware_events(struct bm_perf_events *events, const struct bm_pmu_event *pmu_events,
				size_t count, struct bm_error *err)
{
	int rc = 0;

	prepare_sampling(events, BM_SOURCE_HARDWARE);

	uint64_t period = bm_period_to_branch_count(events->attr.sample_period);

	for (size_t i = 0; !rc && i < count; i++) {
		events->attr = bm_perf_make_hardware_attr(&pmu_events[i], period);
		if (events->rate_options.has_call_stacks)
			events->attr.branch_sample_type |= PERF_SAMPLE_BRANCH_TYPE_SAVE;
		rc = open_on_cpus(events, &pmu_events[i], err);
	}
	/* The kernel overwrites a read-only buffer, so data_head counts records without a consumer. */
	return close_on_error(events, rc ?: map_buffers(events, (size_t)getpagesize(), PROT_READ, err));
}

static int open_timer_events(struct bm_perf_events *events, enum bm_requested_source requested,
			     struct bm_error *err)
{
	static const struct bm_pmu_event timer = { .type = PERF_TYPE_SOFTWARE,
						   .config = PERF_COUNT_SW_CPU_CLOCK };

	if (requested == BM_REQUESTED_WALK && !BM_CAN_WALK)
		return bm_fail(err, -EOPNOTSUPP,
			       "--source walk requires x86-64; --source ip supports every architecture");
	prepare_sampling(events, BM_CAN_WALK && requested != BM_REQUESTED_IP ? BM_SOURCE_WALK : BM_SOURCE_IP);
	return close_on_error(events, open_on_cpus(events, &timer, err));
}

static int open_source(struct bm_perf_events *events, enum bm_requested_source requested,
		       const struct bm_logger *logger, struct bm_error *err)
{
	struct bm_pmu_event pmu_events[BM_PMUS_MAX];
	bool allows_hardware = requested == BM_REQUESTED_AUTO || requested == BM_REQUESTED_HARDWARE;
	size_t count =
		allows_hardware ? bm_pmu_select_events(bm_cpu_get_vendor(), BM_PMU_DIRECTORY, pmu_events) : 0;

	if (!count && requested == BM_REQUESTED_HARDWARE)
		return bm_fail(err, -EOPNOTSUPP,
			       "this machine has no hardware branch records (LBR, BRS or BRBE), as is "
			       "typical of a virtual machine; --source %s does not require them",
			       BM_CAN_WALK ? "walk" : "ip");
	if (count) {
		/* Reopened events have already passed the self-test, and must keep their source. */
		bool is_reopened = events->source == BM_SOURCE_HARDWARE;
		int rc = is_reopened ? 0 : bm_pmu_check_stacks(pmu_events, count, err);

		rc = rc ?: open_hardware_events(events, pmu_events, count, err);
		if (!rc || bm_is_permission_error(rc) || requested == BM_REQUESTED_HARDWARE)
			return rc;
		bm_warn(logger, "hardware branch records are unavailable: %s", err->message);
	}
	return open_timer_events(events, requested, err);
}

unsigned bm_perf_read_rate_limit(void)
{
	char text[32];

	bm_pseudo_file_read(text, sizeof(text), "/proc/sys/kernel/perf_event_max_sample_rate");
	return (unsigned)strtoul(text, nullptr, 10);
}

int bm_perf_events_open_sampling(struct bm_perf_events *events, const struct bm_collector_options *options,
				 struct bm_error *err)
{
	unsigned limit = bm_perf_read_rate_limit();
	unsigned cpu_count = (unsigned)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);

	if (options->has_call_stacks && !BM_CAN_WALK)
		return bm_fail(err, -EOPNOTSUPP, "--call-stacks requires x86-64");
	if (options->overhead <= 0 && limit && options->frequency > limit)
		return bm_fail(err, -ERANGE, "frequency %u exceeds kernel.perf_event_max_sample_rate (%u)",
			       options->frequency, limit);
	events->rate_options =
		(struct bm_rate_options){ .budget = options->overhead,
					  .frequency = options->frequency,
					  .has_call_stacks = options->has_call_stacks,
					  .max_frequency = limit,
					  .max_hardware_frequency = HOST_FREQUENCY_MAX / cpu_count };
	return open_source(events, options->source, options->logger, err);
}

int bm_perf_events_reopen(struct bm_perf_events *events, struct bm_error *err)
{
	static const enum bm_requested_source requested_sources[BM_SOURCE_COUNT] = {
		[BM_SOURCE_IP] = BM_REQUESTED_IP,
		[BM_SOURCE_HARDWARE] = BM_REQUESTED_HARDWARE,
		[BM_SOURCE_WALK] = BM_REQUESTED_WALK,
	};

	bm_perf_events_close(events);
	return open_source(events, requested_sources[events->source], nullptr, err);
}

int bm_perf_events_open_sideband(struct bm_perf_events *events, struct bm_error *err)
{
	static const struct bm_pmu_event dummy = { .type = PERF_TYPE_SOFTWARE,
						   .config = PERF_COUNT_SW_DUMMY };

	events->attr = bm_attr_make_common();
	events->attr.sample_type = BM_SAMPLE_ID_TYPE;
	events->attr.watermark = 1;
	events->attr.wakeup_watermark = BM_SIDEBAND_SIZE / 4;
	bm_attr_enable_sideband(&events->attr);

	int rc = open_on_cpus(events, &dummy, err);

	if (rc == -EINVAL)
		bm_error_set(err, "%s; recording requires Linux 5.12 or later", err->message);
	rc = rc ?: map_buffers(events, BM_SIDEBAND_SIZE, PROT_READ | PROT_WRITE, err);
	return close_on_error(events, rc ?: bm_perf_events_control(events, PERF_EVENT_IOC_ENABLE, 0, err));
}

int bm_perf_events_control(const struct bm_perf_events *events, unsigned long request, unsigned long argument,
			   struct bm_error *err)
{
	bm_vec_each(fd, &events->fds)
		if (ioctl(*fd, request, argument))
			return bm_fail_privileged_call(err, -errno, "control a perf event");
	return 0;
}

void bm_perf_events_close(struct bm_perf_events *events)
{
	bm_vec_each(buffer, &events->buffers)
		munmap(*buffer, events->mapping_size);
	bm_vec_free(&events->buffers);
	events->reported_throttle_count = 0;
	bm_vec_each(fd, &events->fds)
		close(*fd);
	bm_vec_free(&events->fds);
}
