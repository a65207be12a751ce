#include "collector/sampling/register_capture.h"

#include "bpf/sampler.h"
#include "collector/sampling/preemptor.h"
#include "collector/walk/cpu_features.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <bpf/sampler.skel.h>
#include <sched.h>

/* The tracepoint slows every context switch of the host, so it is detached after this many idle sweeps. */
constexpr unsigned IDLE_SWEEPS_MAX = 10;

struct bm_capture {
	struct bm_sampler_bpf *bpf;
	const struct bm_logger *logger;
	struct bpf_link *link; /* of on_resume; NULL while the capture is stopped */
	bool has_warned;
	unsigned idle_sweep_count;
	uint32_t cpu_count;
	struct bm_preemptor *preemptors[]; /* indexed by CPU; shared with no other thread */
};

static void set_state(struct bm_capture *capture, enum bm_capture_state state)
{
	__atomic_store_n(&capture->bpf->bss->capture_state, state, __ATOMIC_RELEASE);
}

int bm_capture_new(struct bm_sampler_bpf *bpf, const struct bm_logger *logger, struct bm_capture **out,
		   struct bm_error *err)
{
	uint32_t cpu_count = bpf_map__max_entries(bpf->maps.preemptors);
	struct bm_capture *capture = calloc(1, sizeof(*capture) + cpu_count * sizeof(struct bm_preemptor *));

	if (!capture)
		return bm_fail_memory(err);
	capture->bpf = bpf;
	capture->logger = logger;
	capture->cpu_count = cpu_count;
	*out = capture;
	return 0;
}

/* Attaches on_resume, and lets the BPF programs wake the preemptors. */
static int attach_program(struct bm_capture *capture, struct bm_error *err)
{
	struct bm_sampler_bpf *bpf = capture->bpf;
	const uint32_t index = 0;
	int walk_fd = bpf_program__fd(bpf->progs.on_walk);

	bpf->bss->xsave_layout = bm_cpu_get_xsave_layout();
	if (!bpf->bss->xsave_layout.enabled)
		return bm_fail(err, -EOPNOTSUPP, "the CPU does not support XSAVE");
	if (bpf_map_update_elem(bpf_map__fd(bpf->maps.walk_program), &index, &walk_fd, BPF_ANY))
		return bm_fail_errno(err, "cannot register the BPF program on_walk for tail calls");
	capture->link = bpf_program__attach(bpf->progs.on_resume);
	if (!capture->link)
		return bm_fail_errno(err, "cannot attach to the tracepoint x86_fpu_regs_activated");
	capture->idle_sweep_count = 0;
	set_state(capture, BM_CAPTURE_ON);
	return 0;
}

static void stop_preemptor(struct bm_capture *capture, uint32_t cpu)
{
	if (!capture->preemptors[cpu])
		return;
	bpf_map_delete_elem(bpf_map__fd(capture->bpf->maps.preemptors), &cpu);
	bm_preemptor_stop(capture->preemptors[cpu]);
	capture->preemptors[cpu] = nullptr;
}

static int start_preemptor(struct bm_capture *capture, uint32_t cpu, struct bm_error *err)
{
	int rc = bm_preemptor_start(cpu, &capture->preemptors[cpu], err);

	if (rc)
		return rc;

	int fd = bm_preemptor_get_fd(capture->preemptors[cpu]);

	if (bpf_map_update_elem(bpf_map__fd(capture->bpf->maps.preemptors), &cpu, &fd, BPF_ANY)) {
		rc = bm_fail_errno(err, "cannot register the wake-up event of CPU %u", cpu);
		stop_preemptor(capture, cpu);
	}
	return rc;
}

static int start_capture(struct bm_capture *capture, uint32_t cpu, struct bm_error *err)
{
	if (cpu >= capture->cpu_count)
		return bm_fail(err, -EINVAL, "invalid CPU %u: there are %u possible CPUs", cpu,
			       capture->cpu_count);

	/* Start the preemptor first: if that fails, the program need not be attached. */
	int rc = capture->preemptors[cpu] ? 0 : start_preemptor(capture, cpu, err);

	/* Other failures of a preemptor are transient or specific to cpu, so the request may be repeated. */
	if (capture->link || (rc && rc != -EPERM))
		return rc;
	rc = rc ?: attach_program(capture, err);
	if (rc) {
		stop_preemptor(capture, cpu);
		set_state(capture, BM_CAPTURE_UNAVAILABLE);
	}
	return rc;
}

void bm_capture_enable_cpu(struct bm_capture *capture, uint32_t cpu)
{
	struct bm_error err;

	if (!start_capture(capture, cpu, &err) || capture->has_warned)
		return;
	bm_warn(capture->logger, "walks that depend on vector registers end early: %s", err.message);
	capture->has_warned = true;
}

void bm_capture_stop(struct bm_capture *capture)
{
	if (!capture->link)
		return;
	set_state(capture, BM_CAPTURE_OFF);
	for (uint32_t cpu = 0; cpu < capture->cpu_count; cpu++)
		stop_preemptor(capture, cpu);
	bpf_link__destroy(capture->link);
	capture->link = nullptr;
}

void bm_capture_sweep(struct bm_capture *capture, bool was_used)
{
	if (!capture->link)
		return;
	capture->idle_sweep_count = was_used ? 0 : capture->idle_sweep_count + 1;
	if (capture->idle_sweep_count > IDLE_SWEEPS_MAX)
		bm_capture_stop(capture);
	for (uint32_t cpu = 0; cpu < capture->cpu_count; cpu++)
		if (capture->preemptors[cpu] && bm_preemptor_has_exited(capture->preemptors[cpu]))
			stop_preemptor(capture, cpu);
}

int bm_capture_probe(struct bm_capture *capture, struct bm_error *err)
{
	return start_capture(capture, (uint32_t)sched_getcpu(), err);
}

void bm_capture_free(struct bm_capture *capture)
{
	if (!capture)
		return;
	bm_capture_stop(capture);
	free(capture);
}
